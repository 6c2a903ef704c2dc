"""The request for a LoRA adapter, as in vLLM."""

import os
from dataclasses import dataclass

from crosswind.checks import text, whole_number, wrong

LARGEST_ID = 2**256  # some scripts use a hash as the id


@dataclass(frozen=True, init=False)
class LoRARequest:
    """A PEFT adapter to generate with. It is identified by its files, so a reused name or id does no harm."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    """A folder, or a name on the hub."""
    base_model_name: str | None

    def __init__(
        self,
        lora_name: str,
        lora_int_id: int,
        lora_path: str | os.PathLike[str] = "",
        lora_local_path: str | os.PathLike[str] | None = None,  # vLLM's older spelling
        base_model_name: str | None = None,
        load_inplace: bool = False,  # has no effect: changed files are always read again
    ) -> None:
        path = lora_path if lora_local_path is None else lora_local_path
        if not isinstance(lora_name, str) or not lora_name:
            raise wrong("lora_name", "a string that is not empty", lora_name)
        if not isinstance(path, str | os.PathLike) or not path:
            raise wrong("lora_path", "the adapter's folder or hub name", path)
        vars(self).update(
            lora_name=lora_name,
            lora_int_id=whole_number("lora_int_id", lora_int_id, 1, LARGEST_ID),
            lora_path=os.fspath(path),
            base_model_name=None if base_model_name is None else text("base_model_name", base_model_name),
        )

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
