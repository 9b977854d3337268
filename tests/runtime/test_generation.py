"""`model.task: generate`, on tiny models with random weights, beside transformers' own `generate`."""

import json
import subprocess
import sys

import enginesmith
import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers
from enginesmith import ConfigError, EnginesmithError
from enginesmith.backends import halving
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.cli import predict
from enginesmith.config.schema import Config
from enginesmith.core import decoding
from enginesmith.core.precisions import FP32
from enginesmith.frontend.export.prompts import PromptReferences
from enginesmith.frontend.sources.subject import Subject
from enginesmith.measure.verify import verify
from enginesmith.report import serving
from enginesmith.stages.bench import stored_bundle

from tests.conftest import CPU_AND_RTX, Project

IDS = {"vocab_size": 100, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
LAYERS = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
TEXTS = {
    "input_ids": np.array([[1, 1, 5, 6, 7], [9, 8, 30, 4, 11]]),
    "attention_mask": np.array([[0, 0, 1, 1, 1], [1] * 5]),
}
SOUNDS = {"input_features": np.random.default_rng(0).uniform(-1, 1, (3, 8, 20)).astype(np.float32)}
EXACT = "onnxruntime-fp32"
on_both = pytest.mark.parametrize("target", ["onnxruntime-fp32", "openvino-fp32"])


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = IDS | sizes | {"vocab_size": 5000, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, initializer_range=0.15))


def bart():
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(**IDS, **LAYERS, d_model=16, init_std=0.5)
    )
    model.generation_config.update(num_beams=4, forced_bos_token_id=0, no_repeat_ngram_size=2, min_length=5)
    return model


def whisper():
    ids = {"bos_token_id": 90, "eos_token_id": 90, "pad_token_id": 90, "decoder_start_token_id": 91}
    sizes = {"vocab_size": 100, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 10}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**ids, **sizes, **LAYERS, init_std=0.5)
    )
    model.generation_config = transformers.GenerationConfig(
        **ids,
        lang_to_id={"<|en|>": 92, "<|de|>": 93},
        task_to_id={"transcribe": 94, "translate": 95},
        no_timestamps_token_id=99,
        forced_decoder_ids=[[1, None], [2, 94]],
        is_multilingual=True,
        suppress_tokens=list(range(91, 100)),
    )
    return model


def saved(build, folder):
    torch.manual_seed(0)
    (model := build().eval()).save_pretrained(folder)
    return model, {"model": {"source": f"hf:{folder}", "task": "generate"}, "generate": {"max_length": 20}}


def deployed(project, build, backends, **keys):
    project.reference, settings = saved(build, project.folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(project.folder / "cache"))
        report = project.deploy(backends, inputs=None, dims={"batch": {"min": 1, "max": 3}}, **settings, **keys)
    assert report.status == "passed", report.reason
    return project


@pytest.fixture(scope="module")
def talker(tmp_path_factory, pool):
    quick = {"seconds": 0.01, "warmup_seconds": 0, "batches": 1, "pytorch": False}
    project = Project(tmp_path_factory.mktemp("llama"), pool)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(5000)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1").save_pretrained(
        project.folder / "model"
    )
    lines = [" ".join(f"w{n}" for n in row) for row in np.random.default_rng(0).integers(4, 5000, (24, 9))]
    project.write("calibration.txt", "\n".join(lines[:20]))
    project.write("evaluation.txt", "\n".join(lines[20:]))
    project.write("metric.py", "def large(outputs, labels):\n    return outputs['tokens'].mean(1) / 5000")
    return deployed(
        project,
        llama,
        (),
        targets=[*({"backend": one} for one in CPU_AND_RTX[:2]), {"backend": "onnxruntime", "precision": "int8"}],
        data={role: {"texts": f"{role}.txt"} for role in ("calibration", "evaluation")},
        accuracy={"metric": "metric.py:large", "max_drop": 0.2},
        benchmark=quick,
    )


@pytest.fixture(scope="module")
def listener(tmp_path_factory, pool):
    return deployed(Project(tmp_path_factory.mktemp("whisper"), pool), whisper, CPU_AND_RTX)


def theirs(model, inputs, **settings):
    tokens = model.generate(**{name: torch.tensor(x) for name, x in inputs.items()}, **settings).numpy()
    if "input_features" in inputs:
        return tokens
    return tokens[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]


@on_both
def test_a_padded_batch_gives_transformers_tokens_on_either_side(talker, target):
    wanted, streamed = theirs(talker.reference, TEXTS, max_new_tokens=15), []
    with enginesmith.load(talker.out, target) as engine:
        np.testing.assert_array_equal(engine.generate(TEXTS, 15, on_token=streamed.append), wanted)
        on_the_right = {name: np.stack([np.roll(x[0], -2), x[1]]) for name, x in TEXTS.items()}
        np.testing.assert_array_equal(engine.generate(on_the_right, max_new_tokens=99), wanted)
    np.testing.assert_array_equal(np.stack(streamed, 1), wanted)


def test_each_rule_acts_as_in_transformers(talker):
    plain = theirs(talker.reference, TEXTS, max_new_tokens=12).tolist()
    (first, second, third, *_), other = plain
    with enginesmith.load(talker.out, EXACT) as engine:
        for rule in (
            {"eos_token_id": third},
            {"eos_token_id": [second, other[4]]},
            {"eos_token_id": second, "min_new_tokens": 2},
            {"eos_token_id": second, "min_length": 7},
            {"suppress_tokens": [second]},
            {"begin_suppress_tokens": [first]},
            {"bad_words_ids": [[first, second], [other[3]]]},
            {"forced_eos_token_id": 2},
            {"repetition_penalty": 0.2},
            {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        ):
            wanted = theirs(talker.reference, TEXTS, max_new_tokens=12, **rule).tolist()
            assert engine.generate(TEXTS, 12, **rule).tolist() == wanted != plain, rule


def test_sampling_is_seeded_and_draws_from_transformers_distribution(talker):
    with enginesmith.load(talker.out, EXACT) as engine:
        one, again, other = (engine.generate(TEXTS, do_sample=True, seed=seed).tolist() for seed in (1, 1, 2))
    assert one == again != other
    scores = wanted = torch.linspace(0, 3, 12)[None]
    for warp in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(0.8),
    ):
        wanted = warp(None, wanted)
    rules = decoding.Decoding(temperature=0.7, top_k=6, top_p=0.8)
    drawn = decoding._draw(scores.numpy().repeat(4000, 0), rules, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn) / 4000, wanted.softmax(1)[0], rtol=0.15)


def test_bad_calls_are_refused_by_name_and_the_engine_goes_on(talker):
    with enginesmith.load(talker.out, EXACT) as engine:
        before = engine.generate(TEXTS)
        for inputs, settings, message in (
            (
                {"input_ids": np.ones((1, 20), int)},
                {},
                "has 20 tokens, which leaves no room within .* max_length of 20",
            ),
            ({"input_ids": [[5000]]}, {}, "holds 5000, and the model takes 0 to 4999"),
            ({"input_ids": [[4], [4, 5]]}, {}, "rows of several lengths"),
            ({"input_ids": [[4]] * 4}, {}, "batch=4 is outside"),
            ({"input_ids": [[4]], "attention_mask": [[0]]}, {}, "with a 1 in every row"),
            ({"text": "Hello"}, {}, "takes a dictionary of input_ids, perhaps with attention_mask"),
            (TEXTS, {"num_beams": 2}, "num_beams=2: beam search is not supported"),
            (TEXTS, {"temprature": 2}, "temprature=2: this setting is not supported; did you mean 'temperature'"),
            (TEXTS, {"max_new_tokens": 0}, "max_new_tokens: input should be greater than 0"),
        ):
            with pytest.raises(ConfigError, match=message):
                engine.generate(inputs, **settings)
        np.testing.assert_array_equal(engine.generate(TEXTS), before)


def test_the_folder_has_each_weight_once_and_times_for_tokens(talker):
    report, weights = talker.result.report, 4 * talker.reference.num_parameters()
    assert report.format == 2 and all(weights < target.size_bytes < 1.3 * weights for target in report.targets[:2])
    timing = report.targets[0].benchmarks[0]
    assert timing.first_token_ms.p50 > 0 and timing.throughput_per_s == pytest.approx(1e3 / timing.latency_ms.mean)
    with pytest.raises(EnginesmithError, match="generate"):
        serving.package(talker.out, talker.folder / "served", "triton")


def test_generate_needs_neither_torch_nor_transformers(listener):
    code = "import sys; sys.modules.update(torch=None, transformers=None); import enginesmith, numpy; "
    code += "print(enginesmith.load(sys.argv[1]).generate({'input_features': numpy.zeros((1, 8, 20))}, 3).shape)"
    assert subprocess.check_output([sys.executable, "-c", code, listener.out], text=True) == "(1, 3)\n"


@on_both
def test_speech_detects_its_language_or_takes_the_one_given(listener, target):
    with enginesmith.load(listener.out, target) as engine:
        for settings in ({}, {"language": "de"}, {"language": "en", "task": "translate"}, {"task": "translate"}):
            wanted = theirs(listener.reference, SOUNDS, max_new_tokens=10, **settings)
            np.testing.assert_array_equal(engine.generate(SOUNDS, 10, **settings), wanted)
        with pytest.raises(ConfigError, match="language=fr: the model has de, en"):
            engine.generate(SOUNDS, language="fr")


def test_the_encoder_and_its_keys_are_in_no_step(listener):
    rtx = listener.result.report.targets[2]
    assert rtx.status == "built" and {name.partition("/")[2] for name in rtx.files} == {
        "model.engine",
        "encoder.engine",
    }
    once, step = (
        [
            entry.value
            for node in onnx.load_from_string(half).graph.node
            if node.op_type in ("MatMul", "Gemm", "Conv")
            for entry in node.metadata_props
        ]
        for half in halving.of_onnx(listener.out / rtx.graph, ["input_features"])
    )
    graph = onnx.load_from_string([*halving.of_onnx(listener.out / rtx.graph, ["input_features"])][1]).graph
    from_tokens = {port.name for port in graph.input if port.name.startswith(("past", "decoder"))}
    encoded = {port.name for port in graph.input} - from_tokens
    for node in (node for node in graph.node if node.op_type != "Shape"):
        assert from_tokens & set(node.input) or not encoded & set(node.input), f"{node.name} could run once"
        from_tokens |= set(node.output) if from_tokens & set(node.input) else set()
    for module in ("model.encoder.conv1", "encoder_attn.k_proj", "encoder_attn.v_proj"):
        assert any(module in name for name in once) and not any(module in name for name in step)


def late(inputs, outputs):
    return {"logits": outputs["logits"] * (1.01 if inputs["past_mask"].shape[1] == 17 else 1)}


def stale(inputs, outputs):
    return {"present_value_0": np.roll(outputs["present_value_0"], 1, 2)}


def unmasked(inputs, outputs):
    return {"present_mask": np.ones_like(outputs["present_mask"])}


def one_token(inputs, outputs):
    return {"logits": outputs["logits"] + (np.arange(5000) == 4321) * np.float32(inputs["past_mask"].shape[1] > 10)}


@pytest.mark.parametrize("fault", [late, stale, unmasked, one_token])
def test_a_planted_fault_fails_the_proof(talker, fault):
    bundle, sound = stored_bundle(talker.out), onnxruntime.open_graph(talker.out / "bundle/model.onnx")
    assert verify(sound, bundle, FP32).failure is None
    failure = verify(lambda inputs: (got := sound(inputs)) | fault(inputs, got), bundle, FP32).failure
    assert "output 'logits' is off by" in failure


def test_the_metric_scores_the_tokens_that_the_engine_makes_by_itself(talker):
    exact, _, reduced = talker.result.report.targets
    assert (exact.accuracy.samples, exact.accuracy.drop) == (4, 0) and exact.accuracy.reference > 0.3
    assert reduced.status == "verified" and reduced.reduction.share > 0.5 and 1e-3 < reduced.parity.error < 0.15
    bundle, sound = stored_bundle(talker.out), onnxruntime.open_graph(talker.out / "bundle/model.onnx")
    bundle.accuracy.max_error = 1e9

    def timid(inputs):
        outputs = sound(inputs)
        return outputs | {"logits": outputs["logits"] - 99 * (np.arange(5000) > 99)}

    assert "large falls from" in verify(timid, bundle, FP32).failure


def test_predict_continues_a_text(talker, capsys):
    predict.run(talker.out, ["w5 w6 w7"], None, True, EXACT, False)
    (wanted,) = theirs(talker.reference, {"input_ids": np.array([[5, 6, 7]])}, max_new_tokens=17).tolist()
    (answer,) = json.loads(capsys.readouterr().out)
    assert answer == {"text": "w5 w6 w7", "generated": " ".join(f"w{n}" for n in wanted), "tokens": wanted}


def subject_of(build, folder):
    model, settings = saved(build, folder)
    return model, Subject(Config.model_validate(settings).blueprint)


def test_the_models_own_config_is_followed_but_for_its_beams(tmp_path):
    model, subject = subject_of(bart, tmp_path)
    known = subject.signature.generation
    assert "sets num_beams, which engines do not follow" in subject.source.warnings[-1]
    with pytest.raises(ConfigError, match=r"num_beams=4 in the model's generation config: .* pass num_beams=1"):
        decoding.rules_of(known, {})
    stream = enginesmith.backends.streams.Stream(subject.run, subject.signature)
    rules = decoding.rules_of(known, {"num_beams": 1, "max_new_tokens": 12})
    ours = decoding.generate(lambda call: stream(stream.completed(call))["logits"], known, TEXTS, rules)
    np.testing.assert_array_equal(ours, theirs(model, TEXTS, max_new_tokens=12, num_beams=1))


def test_a_model_with_a_loop_of_its_own_is_refused(tmp_path):
    _, subject = subject_of(llama, tmp_path)
    usual = subject.model.generate
    subject.model.generate = lambda **given: usual(**given, suppress_tokens=list(range(4900)))
    with pytest.raises(EnginesmithError, match="It has rules of its own"):
        PromptReferences(subject.signature, tmp_path, subject).gather([{"batch": 1, "length": 1, "past": 0}], 0)
