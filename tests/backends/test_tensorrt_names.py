"""The installed TensorRT-RTX has every name that we use. scripts/tensorrt_names.py checks the other releases."""

import pytest
import tensorrt_names as names

SOURCES = names.sources()
VERSION, MEMBERS = names.installed()


def missing(sources, members=MEMBERS):
    return names.missing(names.uses(sources, names.vocabulary_of(MEMBERS)), members, names.RTX, VERSION)


def test_every_name_is_there():
    assert missing(SOURCES) == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("", "OnnxParser"),
        ("BuilderFlag", "TF32"),
        ("ILogger.Severity", "WARNING"),
        ("IExecutionContext", "infer_shapes"),
        ("ICudaEngine", "num_io_tensors"),
        ("IOutputAllocator", "notify_shape"),
        ("DataType", "BF16"),
    ],
)
def test_a_name_that_a_release_drops_is_found(owner, name):
    (fault, *_) = missing(SOURCES, MEMBERS | {owner: MEMBERS[owner] - {name}})
    assert fault.endswith(f"has no {name}")


def test_a_misspelt_call_in_a_new_file_is_found():
    code = "def f(trt, engine):\n refitter = trt.Refitter(engine)\n refitter.get_all_weights()\n refitter.refit_all()"
    assert missing({"new.py": code}) == ["new.py:3: refitter has no refit_all"]
