from types import SimpleNamespace

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo
from crosswind.entrypoints.openai.metrics import Metrics
from tests.support.simulation import Simulation


def test_a_hybrid_models_cache_is_as_full_as_its_state_slots():
    sim = Simulation(blocks=64, states=8)
    for token in range(4):
        sim.add([token], max_tokens=8)
    sim.step()
    info = EngineInfo("test", "float32", 100, 100, 4, 64, 0, True, False, {}, num_states=8)
    engine = SimpleNamespace(index=0, is_up=True, info=info, stats=sim.engine.stats())
    registry = Metrics(SimpleNamespace(engines=[engine], config=EngineConfig("m")), "m").registry
    assert registry.get_sample_value("vllm:kv_cache_usage_perc", {"engine": "0", "model_name": "m"}) == 4 / 8
