"""The larger wide ops as kernel launches. Each file has its reference in `crosswind.models.blocks`."""
