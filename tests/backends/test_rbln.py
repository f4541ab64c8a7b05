"""Compiled batch sizes and artifacts, over optimum-rbln's stand-in."""

import pytest

from mlserver_llm.errors import LoadError
from tests.support.engines import build, job, run


@pytest.fixture
def rbln(vendor):
    return vendor("rbln")


@pytest.mark.parametrize("count", [1, 3, 6])
def test_any_number_of_rows_in_any_order_fills_the_compiled_sizes(rbln, wired, count):
    load_kwargs = {"rbln_decoder_batch_sizes": [4, 2]}
    engine = rbln.build(max_model_len=40, load_kwargs=load_kwargs)
    lengths = [3, 30, 9, 9, 1, 39][:count]
    jobs = [job(i, [70 + i] * length, 40 - length) for i, length in enumerate(lengths)]
    assert run(engine, jobs) == run(build(wired)[0], jobs)


def test_it_compiles_once_and_then_loads_on_any_device(rbln):
    for device in (0, 1):
        rbln.build(tensor_parallel_size=4, load_kwargs={"rbln_config": {"device": device}})
    [compiled], [loaded] = rbln.calls("compile"), rbln.calls("load")
    assert (compiled["num_devices"], loaded["device"]) == (4, 1)


def test_a_compiled_folder_sets_the_limits(rbln, tmp_path):
    rbln.build(max_model_len=64, max_num_seqs=2)
    [folder] = [str(path.parent) for path in tmp_path.rglob("rbln_config.json")]
    limits = rbln.build(model=folder).capabilities
    assert (limits.max_model_len, limits.max_num_seqs) == (64, 2)
    for wrong in ({"max_model_len": 65}, {"max_num_seqs": 3}, {"tensor_parallel_size": 2}):
        with pytest.raises(LoadError, match=f"`{next(iter(wrong))}`"):
            rbln.build(model=folder, **wrong)
