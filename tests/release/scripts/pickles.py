"""The release pickles things and then uses them. The working tree must get the same from its files."""

import pickle
from pathlib import Path

import jobs
import torch
from torch import nn, optim

import shoal

FOLDER = Path("pickles")
# A tf.train.Example with id=7 and a=1.5.
EXAMPLE = (
    b"\n\x1c\n\x0b\n\x02id\x12\x05\x1a\x03\n\x01\x07\n\r\n\x01a\x12\x08\x12\x06\n\x04\0\0\xc0?"
)


def save_model(folder):
    torch.manual_seed(0)
    model = jobs.Tables()
    jobs.fit(
        jobs.Job(model, model.optimizers(), jobs.dataset("lines"), epochs=1), f"{folder}-first"
    )
    FOLDER.mkdir(exist_ok=True)
    torch.save(model, FOLDER / "model.pt")
    return {"before": _outputs(model), "loaded": use_model(folder)}


def _outputs(model):
    seen = jobs.decode_lines(Path("data/lines/first.txt").read_text().splitlines())[0][:20]
    unseen = torch.arange(1000, 1020)
    with torch.no_grad():
        outputs = model(seen), model.words(unseen), model.names(unseen), model.bags(unseen[None])
    return [output.tolist() for output in outputs]


def use_model(folder):
    model = torch.load(FOLDER / "model.pt", weights_only=False)
    assert (type(model.words), type(model.bags)) == (shoal.Embedding, shoal.EmbeddingBag)
    outputs = _outputs(model)
    result, _ = jobs.fit(
        jobs.Job(model, model.optimizers(), jobs.dataset("lines"), epochs=1), folder
    )
    return {"outputs": outputs, "story": jobs.story(result), "trained on": _outputs(model)}


def _parts():
    decode = shoal.TableDecoder(jobs.COLUMNS, "label")
    return {
        "data": jobs.dataset("ragged.csv", decode, max_bad_records=1),
        "averaging": shoal.ModelAverage(decay=0.9),
        "callbacks": jobs.stock_callbacks(),
    }


def _fit(folder, data, averaging, callbacks):
    torch.manual_seed(0)
    model = jobs.Dense(nn.Linear(4, 1))
    more = {"validation": jobs.dataset("held-out.txt", shuffle=False), "callbacks": callbacks}
    optimizers = [optim.SGD(model.parameters(), lr=0.1)]
    job = jobs.Job(model, optimizers, data, {"averaging": averaging}, more, epochs=6)
    return jobs.fit(job, folder)[0]


def save_objects(folder):
    used = _parts()
    objects = {
        "parts": _parts(),
        "result": _fit(f"{folder}-first", **used),
        "used callbacks": used["callbacks"],
        "examples": shoal.ExampleDecoder(["id", "a", "absent"], defaults={"absent": 3}),
        "hash_ids": shoal.hash_ids,
    }
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(objects))
    return use_objects(folder)


def use_objects(folder):
    objects = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert type(objects["result"]) is shoal.Result
    return {
        "a job of the parts": jobs.story(_fit(folder, **objects["parts"])),
        "result": jobs.story(objects["result"]),
        "used callbacks": [callback.state_dict() for callback in objects["used callbacks"]],
        "examples": {name: v.tolist() for name, v in objects["examples"]([EXAMPLE]).items()},
        "hash_ids": objects["hash_ids"](["", "cat", "猫"]).tolist(),
    }
