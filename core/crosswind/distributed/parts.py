"""How a decoder divides between ranks."""

from crosswind.backend import DecoderSpec


def check_divides(whole: DecoderSpec, ranks: int) -> None:
    """Where KV heads are fewer than ranks, each is held by several."""
    if ranks > 1 and not _divides(whole, ranks):
        sizes = ", ".join(str(size) for size in range(1, whole.num_heads + 1) if _divides(whole, size))
        raise ValueError(
            f"tensor_parallel_size={ranks} does not divide this model, which has {whole.num_heads} attention heads, "
            f"{whole.num_kv_heads} KV heads and an MLP {whole.intermediate_size} wide. These sizes do: {sizes}."
        )


def _divides(whole: DecoderSpec, ranks: int) -> bool:
    shares_kv_heads = whole.num_kv_heads % ranks == 0 or ranks % whole.num_kv_heads == 0
    return shares_kv_heads and whole.num_heads % ranks == 0 and whole.intermediate_size % ranks == 0
