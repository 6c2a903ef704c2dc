"""llama.cpp's server as a peer: a model converted to GGUF, and the same token ids sent to it over loopback."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from crosswind.entrypoints.bench.workloads import SampleRequest


def convert(model: str, precision: str, target: Path) -> None:
    """For the plain Llama architecture with SmolLM's tokenizer."""
    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit(f"{model}: only Llama models without RoPE scaling can be converted")
    bpe = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    special = {token["id"] for token in bpe["added_tokens"]}
    vocab = sorted(bpe["model"]["vocab"], key=bpe["model"]["vocab"].get)
    head_dim = config["hidden_size"] // config["num_attention_heads"]

    target.parent.mkdir(parents=True, exist_ok=True)
    out = gguf.GGUFWriter(target.with_suffix(".part"), "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(vocab)
    kinds = gguf.TokenType
    out.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocab))])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not halves
                halves = tensor.view(-1, 2, head_dim // 2, tensor.shape[1])
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            kind = gguf.GGMLQuantizationType[precision.upper() if tensor.ndim == 2 else "F32"]
            data = gguf.quantize(tensor.float().numpy(), kind)
            out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    target.with_suffix(".part").rename(target)


def call(port: int, path: str, body: dict | None = None) -> dict:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{path}: {response.status} {response.read().decode()}")
        return json.load(response)


@contextmanager
def serve(command: list[str], log: Path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise SystemExit(f"llama-server exited; see {log}")
                try:
                    call(port, "/health")
                    break
                except ConnectionError:
                    time.sleep(0.05)
            if "AVX2 = 1" not in log.read_text() and "NEON = 1" not in log.read_text():
                raise SystemExit(f"This llama.cpp is built without AVX2 or NEON, and is no fair peer; see {log}")
            yield port
        finally:
            server.terminate()


def generate(port: int, requests: list[SampleRequest]) -> list[dict]:
    def one(request: SampleRequest) -> dict:
        body = {"prompt": request.prompt_token_ids, "n_predict": request.max_tokens, "ignore_eos": True}
        body |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
        reply = call(port, "/completion", body)
        assert reply["tokens_predicted"] == request.max_tokens, reply
        return reply["timings"]

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(one, requests))
