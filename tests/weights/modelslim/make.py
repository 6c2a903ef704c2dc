"""Writes the checkpoints in this folder with Huawei's ModelSlim, on a CPU. The tests do not run it.

    python -m tests.weights.modelslim.make [NAME ...]

It needs an environment of its own, with Python 3.11, msmodelslim 26.1.0 and transformers 4.57.1.
Beside each checkpoint goes `expected.safetensors`. It holds a sketch of each matrix as ModelSlim restores it, and two
sets of logprobs from transformers: with those matrices, and also with the inputs rounded as ModelSlim rounds them.
"""

import contextlib
import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
import yaml
from safetensors.torch import save_file

from tests.support.quantised import PROMPT, sketch, write_original
from tests.weights.quantised.make import write_tokenizer

FOLDER = Path(__file__).parent
CALIBRATION = [[(step * index + step) % 29 + 3 for index in range(32)] for step in (7, 3, 11, 5)]


def linear_quant(include, inputs=None, **weights):
    """One step of a ModelSlim recipe. `inputs` is the scope of the inputs' scale, if they are quantised."""
    config = {"weight": {"scope": "per_channel", "dtype": "int8", "symmetric": True, "method": "minmax"} | weights}
    if inputs:
        config["act"] = {"scope": inputs, "dtype": "int8", "symmetric": inputs == "per_token", "method": "minmax"}
    return {"type": "linear_quant", "qconfig": config, "include": include}


def command_line(source, target, steps, model_type="Qwen3-8B"):
    """`msmodelslim quant`, which writes today's file names. Returns the model that it saved."""
    from msmodelslim.cli.__main__ import main
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Saver

    texts, recipe = source.parent / "texts.json", source.parent / "recipe.yaml"
    texts.write_text(json.dumps([" ".join(f"w{token}" for token in row) for row in CALIBRATION]))
    save = [{"type": "ascendv1_saver", "part_file_size": 4}]
    spec = {"runner": "model_wise", "process": steps, "save": save, "dataset": str(texts)}
    recipe.write_text(yaml.safe_dump({"apiversion": "modelslim_v1", "spec": spec}))
    arguments = ["--model_path", source, "--save_path", target, "--config_path", recipe, "--model_type", model_type]
    with (
        mock.patch.object(sys, "argv", ["msmodelslim", "quant", "--device", "cpu", *map(str, arguments)]),
        mock.patch.object(AscendV1Saver, "post_run", autospec=True, side_effect=AscendV1Saver.post_run) as saved,
    ):
        main()
    return saved.call_args.args[0].model


def calibrator(source, target, anti_method=None, **options):
    """ModelSlim's older Python interface, which puts the scheme in the file names."""
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # it cannot save a shared tensor
    rows = [[torch.tensor([row]), torch.ones(1, len(row), dtype=torch.long)] for row in CALIBRATION]
    if anti_method:
        AntiOutlier(model, calib_data=rows, cfg=AntiOutlierConfig(anti_method=anti_method, dev_type="cpu")).process()
    config = QuantConfig(dev_type="cpu", mm_tensor=False, disable_names=["lm_head"], **options)
    quantiser = Calibrator(model, config, calib_data=rows, disable_level="L0")
    quantiser.run()
    quantiser.save(str(target), save_type=["safe_tensor"])
    shutil.copyfile(source / "config.json", target / "config.json")
    return quantiser.model


SHIFT_AND_SCALE = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}
ATTENTION, EXPERTS = ["*self_attn*"], ["*mlp.experts*"]
RECIPES = {
    "w8a8-smoothed": partial(
        command_line,
        steps=[
            SHIFT_AND_SCALE,
            linear_quant([*ATTENTION, "*down_proj"], "per_tensor"),
            linear_quant(["*gate_proj", "*up_proj"], "per_token"),
        ],
    ),
    "mixed": partial(
        command_line,
        steps=[
            linear_quant(["*q_proj", "*o_proj"], "per_tensor"),
            linear_quant(["*v_proj"], "per_token"),
            linear_quant(["*gate_proj", "*up_proj"], symmetric=False, method="gptq"),
            linear_quant(["*down_proj"], scope="per_group", symmetric=False, method="gptq", ext={"group_size": 64}),
        ],
    ),
    "w8a8-experts": partial(
        command_line,
        steps=[
            {"type": "group", "configs": [linear_quant(ATTENTION, "per_tensor"), linear_quant(EXPERTS, "per_token")]}
        ],
        model_type="Qwen3-30B",
    ),
    "w4a8-experts": partial(
        command_line,
        steps=[linear_quant(ATTENTION, "per_token"), linear_quant(EXPERTS, "per_token", dtype="int4")],
        model_type="Qwen3-30B",
    ),
    "older-w8a8": partial(calibrator, anti_method="m4", w_bit=8, a_bit=8, act_method=1),
    "older-w8a16": partial(calibrator, w_bit=8, a_bit=16, w_sym=False),
}
# On a CPU, GPTQ and smoothing with a shift fail in 16 bits. bfloat16 changes how `deq_scale` is stored.
DTYPES = {"mixed": "float32", "w8a8-smoothed": "float32", "w8a8-experts": "bfloat16"}


def restore(layer, inputs):
    """A dense layer with the weight and the bias that a quantised one passes to `linear`."""
    with mock.patch.object(torch.nn.functional, "linear", side_effect=torch.nn.functional.linear) as linear:
        layer(torch.ones(1, inputs))
    _, weight, *bias = (*linear.call_args.args, *linear.call_args.kwargs.values())
    dense = torch.nn.Linear(inputs, len(weight), bias=False)
    dense.weight = torch.nn.Parameter(weight.float())
    dense.bias = None if not bias or bias[0] is None else torch.nn.Parameter(bias[0].float())
    return dense


@torch.no_grad()
def make(name, scratch):
    source, target = write_original(scratch / "dense", "experts" in name), scratch / "quantised"
    write_tokenizer(source)
    config = source / "config.json"
    config.write_text(config.read_text().replace("float16", DTYPES.get(name, "float16")))
    torch.manual_seed(0)
    rounding = RECIPES[name](source, target).float()

    restored, expected = copy.deepcopy(rounding), {}
    for module, layer in rounding.named_modules():
        if module.endswith("_proj"):
            restored.set_submodule(module, dense := restore(layer, layer.weight.shape[1]))
            expected[f"{module}.weight"] = sketch(dense.weight)
    for key, model in (("logprobs", restored), ("logprobs_with_rounded_inputs", rounding)):
        expected[key] = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)

    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir()
    for file in (target / "config.json", *target.glob("quant_model_*")):
        shutil.copyfile(file, FOLDER / name / file.name)
    save_file(expected, FOLDER / name / "expected.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # ModelSlim leaves files
            make(name, Path(scratch))
