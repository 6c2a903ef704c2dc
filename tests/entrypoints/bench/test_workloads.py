import hashlib
import json

import pytest

from crosswind.entrypoints.bench.workloads import read_shape, workload


def test_a_named_workload_never_changes():
    """Published figures, ours and other engines', were taken on these very ids."""
    requests = [list(request) for name in ("cpu-mixed", "rag") for request in workload(name)]
    assert hashlib.sha256(json.dumps(requests).encode()).hexdigest()[:16] == "c15742f5eb3d65a5"


def test_a_custom_workload_has_the_shape_asked_for():
    requests = workload("requests=30,prompt=2-4,output=7,prefix=10,groups=3")
    assert {len(request.prompt_token_ids) for request in requests} == {12, 13, 14}
    assert {request.max_tokens for request in requests} == {7}
    assert len({tuple(request.prompt_token_ids[:10]) for request in requests}) == 3
    for mistake in ("requests=1,prompt=5", "requests=0,prompt=5,output=1", "requests=1,prompt=5-2,output=1"):
        with pytest.raises(ValueError, match="There is no workload"):
            read_shape(mistake)
