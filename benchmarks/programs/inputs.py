"""Makes the data sets and models that the programs read: `python inputs.py FOLDER NAME...`.

It runs in the programs' environment. All data and weights are random. Only GPT-2's vocabulary is
downloaded.
"""

import hashlib
import json
import pickle
import random
import shutil
import struct
import sys
from pathlib import Path

import numpy as np

WORDS = "the a cat dog sees finds red small house river and then walks home with every day".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}:\n{{ m['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
rng = np.random.default_rng(0)


def sentence(words=12):
    return " ".join(random.choices(WORDS, k=random.randint(words // 2, words)))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_rows(folder, make_row, splits=(("train", 1024), ("test", 64))):
    for split, count in splits:
        lines = (json.dumps(make_row()) + "\n" for _ in range(count))
        write(folder / f"{split}.jsonl", "".join(lines))


def pixels(*shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


def images(folder):
    from PIL import Image

    for split, count in (("train", 64), ("val", 8)):
        for label in range(8):
            (folder / split / f"n{label}").mkdir(parents=True)
            for number in range(count):
                name = f"{split}/n{label}/n{label}_{number}.jpg"
                Image.fromarray(pixels(64, 64, 3)).save(folder / name)


def latents(folder):
    for kind in ("features", "labels"):
        (folder / f"imagenet256_{kind}").mkdir(parents=True)
    for number in range(512):
        features = rng.standard_normal((1, 4, 32, 32), dtype=np.float32)
        np.save(folder / f"imagenet256_features/{number}.npy", features)
        np.save(folder / f"imagenet256_labels/{number}.npy", rng.integers(0, 1000, 1))


def mnist(folder):
    for split, count in (("train", 8192), ("t10k", 1024)):
        raw = folder / "MNIST/raw"
        header = struct.pack(">4i", 2051, count, 28, 28)
        write(raw / f"{split}-images-idx3-ubyte", header + pixels(count, 784).tobytes())
        header = struct.pack(">2i", 2049, count)
        write(raw / f"{split}-labels-idx1-ubyte", header + (pixels(count) % 10).tobytes())


def cifar(folder):
    folder /= "cifar-10-batches-py"
    for name in [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]:
        batch = {"data": pixels(1000, 3072), "labels": (pixels(1000) % 10).tolist()}
        write(folder / name, pickle.dumps(batch))
    write(folder / "batches.meta", pickle.dumps({"label_names": WORDS[:10]}))


def tokens(folder):
    for name in ("train", "val"):
        ids = rng.integers(0, 32000, 1 << 21, dtype=np.uint16)
        write(folder / f"plain/{name}.bin", ids.tobytes())
        header = struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0")
        write(folder / f"with-header/{name}.bin", header + ids.tobytes())
        (folder / "numpy").mkdir(exist_ok=True)
        np.save(folder / f"numpy/{name}.npy", ids)


def text(folder):
    write(folder / "input.txt", "\n".join(sentence() for _ in range(20_000)))
    write_rows(folder / "rows", lambda: {"text": sentence(100)})


def wikitext(folder):
    splits = (("train", 1024), ("validation", 64), ("test", 64))
    write_rows(folder, lambda: {"text": sentence(40)}, splits)
    files = [{"split": split, "path": f"{split}.jsonl"} for split, _ in splits]
    card = {"configs": [{"config_name": "wikitext-2-v1", "data_files": files}]}
    write(folder / "README.md", f"---\n{json.dumps(card)}\n---\n")


def hellaswag(folder):
    def row():
        return {"ctx": sentence(), "label": 1, "endings": [sentence() for _ in range(4)]}

    write_rows(folder, row, [("hellaswag_val", 16)])


def exchange(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": sentence()}]


def chats(folder):
    write_rows(folder, lambda: {"messages": exchange(sentence())})


def preferences(folder):
    def row():
        question = sentence()
        return {"chosen": exchange(question), "rejected": exchange(question)}

    write_rows(folder, row)


def instructions(folder):
    write_rows(folder, lambda: {"instruction": sentence(), "input": "", "output": sentence()})


def gpt2_vocabulary(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", name)


def tiktoken(folder):
    """The cache from which tiktoken reads GPT-2's vocabulary. A file is named after its address."""
    folder.mkdir()
    for theirs, ours in (("vocab.bpe", "merges.txt"), ("encoder.json", "vocab.json")):
        address = f"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/{theirs}"
        shutil.copy(gpt2_vocabulary(ours), folder / hashlib.sha1(address.encode()).hexdigest())


def torch_hub(folder):
    """DINO lists the models of another repository, which it would otherwise download."""
    write(folder / "hub/facebookresearch_xcit_main/hubconf.py", "")


def llama(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=50304,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def vae(folder):
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
    ).save_pretrained(folder)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        random.seed(0)
        unfinished = Path(sys.argv[1], f"{name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        globals()[name](unfinished)
        unfinished.rename(unfinished.with_suffix(""))
