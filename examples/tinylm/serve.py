"""Serve the model with the part of OpenAI's API that a chat needs."""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from model import Model, batch, corpus

parser = argparse.ArgumentParser()
parser.add_argument("--weights", help="from train.py; without them it trains for a moment first")
parser.add_argument("--port", type=int, default=int(os.environ.get("PORT", 8000)))
args = parser.parse_args()

if args.weights:
    weights = torch.load(args.weights, map_location="cpu")
    model = Model(weights["embed.weight"].shape[1])
    model.load_state_dict(weights)
else:
    model, text = Model(64), corpus(None)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(100):
        optimiser.zero_grad()
        model.loss(batch(text, 16, step)).backward()
        optimiser.step()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, kind, pieces):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in map(str.encode, pieces):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def do_GET(self):
        self.answer(
            "application/json",
            [json.dumps({"object": "list", "data": [{"id": "tinylm", "object": "model"}]})],
        )

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = model.continuation(request["messages"][-1]["content"], request.get("max_tokens") or 100)

        def body(kind, finish, **choice):
            choices = [{"index": 0, "finish_reason": finish, **choice}]
            return json.dumps(
                {
                    "id": "chat",
                    "object": kind,
                    "created": int(time.time()),
                    "model": "tinylm",
                    "choices": choices,
                }
            )

        def events():
            for letter in reply:
                yield f"data: {body('chat.completion.chunk', None, delta={'content': letter})}\n\n"
            yield f"data: {body('chat.completion.chunk', 'length', delta={})}\n\ndata: [DONE]\n\n"

        if request.get("stream"):
            self.answer("text/event-stream", events())
        else:
            message = {"role": "assistant", "content": "".join(reply)}
            self.answer("application/json", [body("chat.completion", "length", message=message)])


ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
