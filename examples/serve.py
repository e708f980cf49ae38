"""Serves the DeepFM of deepfm.py over HTTP, and follows its job while that trains.

    python examples/serve.py --dir clicks --port 8000

POST /predict takes {"rows": [...]}. Each row is a line in Criteo's format, without the label. This needs
`pip install fastapi uvicorn`.
"""

import argparse
from typing import Annotated

import uvicorn
from deepfm import DeepFM, decode_text
from fastapi import Body, FastAPI, HTTPException
from options import parse

import shoal


def make_app(live):
    app = FastAPI()

    @app.post("/predict")
    def predict(rows: Annotated[list[str], Body(embed=True, min_length=1)]):
        if live.step is None:
            raise HTTPException(503, "The job has no checkpoint yet.")
        try:
            numbers, ids, _ = decode_text([f"0\t{row}" for row in rows])
        except ValueError:
            raise HTTPException(
                422, "A row is 13 integers and 26 categories, between tabs."
            ) from None
        logits, step = live.with_step(numbers, ids)
        return {"step": step, "probabilities": logits.sigmoid().tolist()}

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--dir", default="clicks", help="the job's folder, or its URL")
    add("--host", default="127.0.0.1", help="to listen on; the server asks for no password")
    add("--port", type=int, default=8000, help="to listen on")
    add("--dim", type=int, default=8, help="as in the job")
    add("--widths", type=int, nargs="+", default=[128, 64], help="as in the job")
    args = parse(parser)
    with shoal.LiveModel(DeepFM(args.dim, args.widths), args.dir) as live:
        uvicorn.run(make_app(live), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
