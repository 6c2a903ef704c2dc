"""The mathematics. Nothing here knows a device, and the decoder knows no checkpoint.

- `decoder`: the one decoder. Its layers are made of `blocks`, which call the wide `ops` on the weights in `layers`.
- `decoder_loading`: makes that decoder from a checkpoint.
- `families`: for each `model_type`, from `config.json` to a description of that decoder, and its tensors' names.
- `sharded`: tensor parallelism, as a wrapper around any ops.
- `vision`: image processors and vision towers. `media` puts their embeddings into the decoder.
- `draft_head`: MTP and EAGLE-3.
- `offloading`: keeps some weights in host memory, for `cpu_offload_gb`.
- `encoder`: BERT-style encoders. `pooling` turns their states, or any model's, into embeddings.
- `classifier`: the head of a classifier, a reranker or a reward model, which follows the pooling.
- `fallback`: any other causal model, through transformers' own modules.
"""
