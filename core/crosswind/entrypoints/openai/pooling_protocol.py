"""The bodies of requests to score, rerank, classify and pool. They are vLLM's, which follow Jina's and Cohere's."""

from typing import Any, ClassVar, Literal

from crosswind.entrypoints.openai.protocol import MAX_CHAT_VALUES, ModelRequest
from crosswind.entrypoints.openai.unsupported import UNSUPPORTED, Unsupported

Text = str | dict[str, Any]
"""A string, or Cohere's and Jina's `{"text": ...}`."""


class ActivationRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED | {
        "activation": ("this older name (send use_activation)", ()),
        "softmax": ("this older name (send use_activation)", ()),
        "max_chunks_per_doc": ("scoring a document in chunks (split it, or set max_tokens_per_doc)", ()),
        "rank_fields": ("documents with several fields (send each as one text)", ([], ["text"])),
        "return_embeddings": ("embeddings in a ranking (use /v1/embeddings)", (False,)),
    }
    max_json_values: ClassVar[int] = MAX_CHAT_VALUES

    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class PairRequest(ActivationRequest, kw_only=True):
    instruction: str | None = None
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0


class ScoreRequest(PairRequest, kw_only=True):
    """Score `documents` for `queries`: one query for all, or one for each. The other names are older ones of these."""

    queries: Text | list[Text] | None = None
    documents: Text | list[Text] | None = None
    items: Text | list[Text] | None = None
    text_1: Text | list[Text] | None = None
    text_2: Text | list[Text] | None = None
    data_1: Text | list[Text] | None = None
    data_2: Text | list[Text] | None = None


class RerankRequest(PairRequest, kw_only=True):
    """Sort `documents` by their relevance to `query`, and return the best `top_n`, or else all."""

    query: Text
    documents: Text | list[Text]
    top_n: int = 0
    return_documents: bool = True


class ClassifyRequest(ActivationRequest, kw_only=True):
    """Classify `input`, which is a text, a list of token ids, or a list of either. Or classify one conversation."""

    input: str | list[int | str | list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # type: ignore[assignment]  # by default, a template writes its own
    add_generation_prompt: bool = False
    continue_final_message: bool = False


class PoolingRequest(ClassifyRequest, kw_only=True):
    """The model's vector for each input: a classifier's or a reward model's value for each label, or an embedding."""

    task: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"


EXAMPLES: dict[type[Any], dict[str, Any]] = {
    ScoreRequest: {"queries": "Where is Paris?", "documents": ["Paris is in France.", "Cats sleep a lot."]},
    RerankRequest: {"query": "Where is Paris?", "documents": ["Paris is in France.", "Cats sleep a lot."]},
    ClassifyRequest: {"input": ["It works well."]},
    PoolingRequest: {"input": ["It works well."]},
}
