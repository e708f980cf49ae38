"""Learns to write a poem's next line, with stacked LSTMs and attention.

    shoal run --trainers 2 --dir poems examples/poetry.py --data poems.txt --write 白日依山盡

Each line of the data is a title, an author and a poem, with tabs between them and a `.` between the
poem's lines. The dictionary has a character a line, after `<s>`, `<e>` and `<unk>`.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
from options import existing_file, parse
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import shoal

MARKS = ["<s>", "<e>", "<unk>"]
START, END, UNKNOWN = range(3)
PADDING = -100  # which cross_entropy ignores


class Poet(nn.Module):
    def __init__(self, characters, width, encoder_depth, decoder_depth):
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.encoder = nn.LSTM(width, width, encoder_depth, batch_first=True, bidirectional=True)
        self.memory = nn.Linear(2 * width, width)
        self.decoder = nn.LSTM(width, width, decoder_depth, batch_first=True)
        self.attended = nn.Linear(2 * width, width)
        self.output = nn.Linear(width, characters)

    def forward(self, lines, written):
        """Scores for the character after each of those written so far."""
        there = lines != PADDING
        packed = pack_padded_sequence(self._embed(lines), there.sum(1).cpu(), True, False)
        memory = self.memory(pad_packed_sequence(self.encoder(packed)[0], True)[0])
        gist = (memory * there[..., None]).sum(1) / there.sum(1, keepdim=True)
        hidden = gist.tanh().expand(self.decoder.num_layers, -1, -1).contiguous()
        states, _ = self.decoder(self._embed(written), (hidden, torch.zeros_like(hidden)))
        scores = (states @ memory.transpose(1, 2)).masked_fill(~there[:, None], -torch.inf)
        return self.output(self.attended(torch.cat([states, scores.softmax(2) @ memory], 2)).tanh())

    def _embed(self, characters):
        return self.embedding(characters.clamp(min=0))


class Perplexity(MeanMetric):
    def compute(self):
        return super().compute().exp()


def step_fn(model, batch):
    """The loss, and for the perplexity that of each character, without end marks."""
    lines, written, wanted = batch
    losses = cross_entropy(model(lines, written).flatten(0, 1), wanted.flatten(), reduction="none")
    return losses.sum() / (wanted != PADDING).sum(), losses[wanted.flatten() > END].detach()


def collate(pairs):
    columns = zip(*((line, [START, *then], [*then, END]) for line, then in pairs), strict=True)
    return tuple(pad_sequence(list(map(torch.tensor, rows)), True, PADDING) for rows in columns)


def read_lines(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SystemExit(f"{str(path)!r} is not UTF-8. Save it as that.") from None
    return [line.strip() for line in text.split("\n") if line.strip()]


def read_dictionary(path):
    characters = read_lines(path)
    if characters[:3] != MARKS:
        raise SystemExit(f"{str(path)!r} must begin with the lines {', '.join(MARKS)}.")
    return characters


def encoder(characters):
    numbers = {character: number for number, character in enumerate(characters)}
    return lambda line: [numbers.get(character, UNKNOWN) for character in line]


def read_pairs(args, characters):
    """Each line with the next: those to train on, and those held out."""
    encode = encoder(characters)
    poems = [filter(None, row.rpartition("\t")[2].split(".")) for row in read_lines(args.data)]
    pairs = [list(pairwise(map(encode, poem))) for poem in poems]
    parts = pairs[: -args.held_out], pairs[-args.held_out :]
    training, held_out = ([pair for poem in part for pair in poem] for part in parts)
    if not training or not held_out:
        raise SystemExit(
            f"{str(args.data)!r} needs more than --held-out {args.held_out} poems, each with a `.` "
            "between its lines."
        )
    return training, held_out


@torch.no_grad()
def write_poem(model, characters, first, lines=4):
    """Takes the likeliest character that the poem does not have yet."""
    poem, device = [encoder(characters)(first)], model.output.weight.device
    while len(poem) < lines:
        line = [START]
        while len(line) <= len(first):
            last, written = (torch.tensor([row], device=device) for row in (poem[-1], line))
            scores = model(last, written)[0, -1]
            scores[[number for row in (*poem, line) for number in row]] = -1e9
            line.append(len(MARKS) + int(scores[len(MARKS) :].argmax()))
        poem.append(line[1:])
    return [first, *("".join(characters[number] for number in line) for line in poem[1:])]


def read_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, help="the poems")
    add("--dictionary", type=Path, help="by default dict.txt, beside the poems")
    add("--out", type=Path, help="the job's folder under plain python; on a cluster, --dir decides")
    add("--start-from", type=Path, help="a model to start from: anything that shoal.load reads")
    add("--epochs", type=int, default=10, help="the job's total")
    add("--max-steps", type=int, help="end after this many steps")
    add("--batch-size", type=int, default=16, help="pairs of lines")
    add("--encoder-depth", type=int, default=3, help="layers")
    add("--decoder-depth", type=int, default=3, help="layers")
    add("--width", type=int, default=512, help="of each layer")
    add("--rate", type=float, default=1e-4, help="Adam's")
    add("--batches-per-step", type=int, help="train in sync mode, with steps of this many batches")
    add("--local-steps", type=int, help="in sync mode, each of those is a round of this many")
    add("--held-out", type=int, default=1000, help="how many of the last poems validate")
    add("--device", default="auto", help="cpu, cuda or auto")
    add("--write", metavar="LINE", help="afterwards, write a poem that begins with this line")
    args = parse(parser)
    args.dictionary = args.dictionary or existing_file(parser, args, "data").with_name("dict.txt")
    existing_file(parser, args, "data")
    existing_file(parser, args, "dictionary")
    return args


def build(args, characters):
    torch.manual_seed(0)
    model = Poet(len(characters), args.width, args.encoder_depth, args.decoder_depth)
    return model, torch.optim.Adam(model.parameters(), args.rate, weight_decay=1e-5)


def main():
    args = read_options()
    characters = read_dictionary(args.dictionary)
    training, held_out = read_pairs(args, characters)
    model, optimizer = build(args, characters)
    if args.start_from:
        shoal.load(model, args.start_from)
    trainer = shoal.Trainer(
        model,
        optimizer,
        step_fn=step_fn,
        metrics={"perplexity": Perplexity()},
        averaging=shoal.ModelAverage(0.5, 2500),
        mode="sync" if args.batches_per_step else "async",
        batches_per_step=args.batches_per_step,
        local_steps=args.local_steps,
        device=args.device,
        dir=args.out,
    )
    result = trainer.fit(
        DataLoader(training, args.batch_size, shuffle=True, collate_fn=collate),
        validation=DataLoader(held_out, 256, collate_fn=collate),
        max_epochs=args.epochs,
        max_steps=args.max_steps,
        callbacks=[
            shoal.Logger(10),
            shoal.ModelCheckpoint(every_n_train_steps=1000, every_n_epochs=1, prefix="poet"),
        ],
    )
    if trainer.is_global_zero:
        if "val_perplexity" in result.metrics:
            print(f"perplexity {result.metrics['val_perplexity']:.1f}")
        if args.write:
            shoal.load(model, result.model_path.parent, averaged=True)
            print(*write_poem(model.eval(), characters, args.write), sep="\n")


if __name__ == "__main__":
    main()
