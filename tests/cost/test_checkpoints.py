"""Multimodal, quantized and unknown models, from local files and from a mock of the Hub."""

import http.server
import json
import sys
import threading

import pytest

from tests.cost.cases import LLAMA_8B, LLAMA_70B, write_model
from tests.cost.test_fit import in_check
from tests.cost.test_memory import BILLIONS_8, BILLIONS_70, TRAINER, memory, torchrun
from tests.support.processes import environment, python
from trainguard.cli.main import main

PROGRAM = f"{TRAINER} --max_length 1024 --gradient_checkpointing --model_name_or_path"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
HUB_MODELS = {"org/llama": LLAMA_8B, "org/new": {"model_type": "new", "dtype": "bfloat16"}}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def write_header(path, shapes):
    header = json.dumps({name: {"dtype": "BF16", "shape": shape} for name, shape in shapes.items()})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())


def test_an_unknown_architecture_is_counted_in_its_weight_files(model):
    write_model(model, {"model_type": "new", "dtype": "bfloat16"})
    write_header(model / "model-00001-of-00002.safetensors", {"a": [1000, 1000], "b": [7]})
    write_header(model / "model-00002-of-00002.safetensors", {"c": [10, 20, 30]})
    record = memory(f"{PROGRAM} model", "--gpu", "h100")
    assert (record["parameter_count"], record["fits"]) == (1_006_007, None)
    assert "'new' are not modelled" in in_check(f"{PROGRAM} model")[1][0]

    index = {"metadata": {"total_size": 2 * BILLIONS_70}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    record = memory(f"{PROGRAM} model", "--gpu", "h100")
    assert (record["parameter_count"], record["fits"]) == (BILLIONS_70, False)
    assert in_check(f"{PROGRAM} model") == (["warning"], [])


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"\xff" * 64, b"\2" + bytes(7) + b"[]"]
)
def test_the_config_is_used_if_the_weight_files_cannot_be_read(content, model):
    write_model(model, {**LLAMA_8B, "model_type": "new", "tie_word_embeddings": False})
    (model / "model.safetensors").write_bytes(content)
    assert memory(f"{PROGRAM} model")["parameter_count"] == pytest.approx(BILLIONS_8, rel=0.001)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        *(("llava", 0.02), ("qwen2_vl", 0.02), ("qwen2_5_vl", 0.02), ("mistral3", 0.02)),
        *(("gpt_oss", 0.05), ("falcon", 0.05), ("starcoder2", 0.05), ("cohere", 0.05)),
        *(("glm4", 0.05), ("opt", 0.05), ("bloom", 0.05), ("phi", 0.05)),
    ],
)
def test_the_count_from_a_config_is_near_that_of_the_real_model(kind, tolerance, model):
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(kind)
    settings.save_pretrained(model)
    multimodal = hasattr(settings, "vision_config")
    auto = getattr(transformers, f"AutoModelFor{'ImageTextToText' if multimodal else 'CausalLM'}")
    with torch.device("meta"):
        real = auto.from_config(settings).num_parameters()
    assert memory(f"{PROGRAM} model")["parameter_count"] == pytest.approx(real, rel=tolerance)


def test_a_multimodal_model_has_the_rest_of_its_weight_files(model):
    write_model(model, {"model_type": "llava", "text_config": LLAMA_8B, "dtype": "bfloat16"})
    index = {"metadata": {"total_parameters": BILLIONS_8 + 10**9}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    record = memory(f"{PROGRAM} model --use_peft", "--gpu", "h100")
    assert record["resident_bytes"]["parameters"] == pytest.approx(2 * (BILLIONS_8 + 1e9), rel=0.01)
    assert record["verdict"] == "fits" and "encoders" in " ".join(record["assumptions"])


@pytest.mark.parametrize(
    ("quantization", "verdict"),
    [({"quant_method": "gptq", "bits": 4}, "fits"), ({"quant_method": "mxfp4"}, None)],
)
def test_a_quantized_checkpoint(quantization, verdict, model):
    write_model(model, {**LLAMA_70B, "dtype": "bfloat16", "quantization_config": quantization})
    assert memory(f"{PROGRAM} model --use_peft", "--gpu", "h100")["verdict"] == verdict


class MockHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name, _, file = self.path.lstrip("/").partition("/resolve/")
        answer = HUB_MODELS.get(name) if file.endswith("/config.json") else None
        if self.path.startswith("/api/models/org/new"):
            counts = {"total": BILLIONS_70, "parameters": {"BF16": BILLIONS_70}}
            answer = {"id": "org/new", "safetensors": counts}
        body = json.dumps(answer).encode()
        self.send_response(200 if answer else 404)
        headers = {"X-Repo-Commit": COMMIT, "ETag": '"abc"', "Content-Length": len(body)}
        for key, value in (headers if answer else {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """Return a function that runs trainguard against the mock, and the mock's list of requests."""
    with http.server.HTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def run(*words, model, **variables):
            env = environment(
                HF_HOME=tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}"
            )
            env = {k: v for k, v in env.items() if "proxy" not in k.lower() and "HF_HUB" not in k}
            words = *words, "--gpu", "h100", "--format", "json", "--"
            return python(
                "-m", "trainguard", *words, *torchrun(f"{PROGRAM} {model}"), env=env | variables
            )

        yield run, server.requests
        server.shutdown()


@pytest.mark.frameworks
def test_estimate_fetches_only_metadata_and_says_so(hub):
    run, requests = hub
    done = run("estimate", "memory", model="org/new")
    assert json.loads(done.stdout)["parameter_count"] == BILLIONS_70, done.output
    assert "fetching the config.json of org/new from the Hugging Face Hub" in done.stderr
    assert all(path.endswith("/config.json") or "/api/models/" in path for path in requests)
    done = run("estimate", "memory", model="org/absent")
    assert done.returncode == 2 and "the Hub did not give its config.json" in done.stderr


@pytest.mark.frameworks
def test_check_and_offline_mode_send_nothing_but_use_the_cache(hub):
    run, requests = hub
    assert "GPU memory was not estimated" in run("check", model="org/llama").stdout
    assert (
        "HF_HUB_OFFLINE" in run("estimate", "memory", model="org/llama", HF_HUB_OFFLINE="1").stderr
    )
    assert not requests
    assert json.loads(run("estimate", "memory", model="org/llama").stdout)["fits"] is False
    requests.clear()
    assert "billion parameters" in run("check", model="org/llama").stdout and not requests


def test_without_the_optional_library_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert main(["estimate", "memory", "--", *torchrun(f"{PROGRAM} org/llama")]) == 2
    assert "trainguard[hub]" in capsys.readouterr().err
