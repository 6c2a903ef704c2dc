"""Texts embedded or reranked per second by Crosswind and by sentence-transformers, on one model, device and dtype.

python benchmarks/embeddings.py --device cpu --dtype float32 --texts 256 [--rerank]
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from crosswind import LLM

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "which one of the two is not there"
Runs = dict[str, Callable[[list[str]], Any]]
WORDS = "the of and to in is that for on with as by at from this have not are but they which one all there"


def make_texts(count: int, seed: int = 0) -> list[str]:
    """Lengths are log-normal around 35 words, as in a mix of queries and passages."""
    rng = random.Random(seed)
    lengths = [min(1 + int(rng.lognormvariate(3.5, 0.8)), 200) for _ in range(count)]
    return [" ".join(rng.choices(WORDS.split(), k=length)) for length in lengths]


def embedding_runs(llm: LLM, args: argparse.Namespace) -> Runs:
    peer = SentenceTransformer(args.model, device=args.device).to(getattr(torch, args.dtype))
    return {
        "crosswind": lambda texts: [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)],
        "sentence_transformers": lambda texts: peer.encode(texts, batch_size=args.batch_size),
    }


def reranking_runs(llm: LLM, args: argparse.Namespace) -> Runs:
    peer = CrossEncoder(args.model, device=args.device).to(getattr(torch, args.dtype))
    return {
        "crosswind": lambda texts: [output.outputs.score for output in llm.score(QUERY, texts, use_tqdm=False)],
        "sentence_transformers": lambda texts: peer.predict(
            [(QUERY, text) for text in texts], batch_size=args.batch_size
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rerank", action="store_true", help="Score the texts for a query, with a cross-encoder.")
    parser.add_argument("--model", help=f"By default {EMBEDDER}, or {RERANKER}.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32, help="sentence-transformers', whose default this is.")
    parser.add_argument("--rounds", type=int, default=3, help="The two take turns, and each one's best counts.")
    args = parser.parse_args()
    args.model = args.model or (RERANKER if args.rerank else EMBEDDER)

    with LLM(args.model, device=args.device, dtype=args.dtype, enable_prefix_caching=False) as llm:
        runs = reranking_runs(llm, args) if args.rerank else embedding_runs(llm, args)
        rates, vectors = dict.fromkeys(runs, 0), {}
        for seed in range(args.rounds):
            texts = make_texts(args.texts, seed)  # new lengths, or a kernel that is planned for each shape looks free
            for name, run in runs.items():
                began = time.perf_counter()
                vectors[name] = run(texts)
                rates[name] = max(rates[name], round(len(texts) / (time.perf_counter() - began)))
    ours, theirs = (np.asarray(each, np.float32) for each in vectors.values())
    print(json.dumps({"texts_per_s": rates, "largest_difference": float(np.abs(ours - theirs).max())}))


if __name__ == "__main__":
    main()
