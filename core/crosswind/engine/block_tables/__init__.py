"""A request has one block table for each cache group. There is one class, in one file, for each kind of group."""
