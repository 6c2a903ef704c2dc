"""How a caller names an adapter."""

import os
from dataclasses import dataclass

from crosswind.errors import InputError


@dataclass(frozen=True, init=False)
class LoRARequest:
    """A PEFT adapter to generate with. Adapters are told apart by their files, so no name or id can mix two up."""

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
        load_inplace: bool = False,  # changed files are always noticed
    ) -> None:
        path = lora_path or lora_local_path
        if not isinstance(lora_name, str) or not lora_name:
            raise InputError(f"lora_name must be a string that is not empty, not {lora_name!r:.80}.", "lora_name")
        if not hasattr(lora_int_id, "__index__") or lora_int_id < 1:
            raise InputError(f"lora_int_id must be a whole number from 1 up, not {lora_int_id!r:.80}.", "lora_int_id")
        if not isinstance(path, str | os.PathLike) or not path:
            raise InputError(f"lora_path must be the adapter's folder or hub name, not {path!r:.80}.", "lora_path")
        vars(self).update(
            lora_name=lora_name,
            lora_int_id=int(lora_int_id),
            lora_path=os.fspath(path),
            base_model_name=base_model_name,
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
