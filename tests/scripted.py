"""A server on the loopback interface that answers as OpenAI, Anthropic or Gemini would, from a script."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SCORES = """
    import torch
    from torch import nn

    rows, width = 256, 16

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.keys = nn.Parameter(torch.randn(1024, width))

        def forward(self, x):
            return (x[:, None, :] * self.keys).sum(-1)

    def get_inputs():
        return [torch.randn(rows, width)]

    def get_init_inputs():
        return [width]
"""
"""A product spelled so that it is many times slower than it need be, which no noise in the timing can hide."""


def kernel(body, top=""):
    """For the region of `SCORES`."""
    return f"""import torch
{top}

class ModelNew(torch.nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(1024, 16))

    def forward(self, x):
        {body}
"""


RIGHT = kernel("return x @ self.weight.T")


def reply(code, idea="write the sum of products as a matrix product"):
    return f"Diagnosis: it stores every product.\nIdea: {idea}\n\n```python\n{code}```\n"


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


@dataclass
class Answer:
    text: str = ""
    status: int = 200  # or 0, to hang up
    cut_off: bool = False
    headers: dict = field(default_factory=dict)
    raw: bytes | None = None
    code: str | None = None  # of an error


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        first = (self.body.get("messages") or self.body["contents"])[0]
        parts = first.get("content") or first["parts"]
        return parts if isinstance(parts, str) else parts[0]["text"]


def _body(path, answer):
    if answer.status != 200:
        return {"type": "error", "error": {"message": answer.text, "type": "error", "code": answer.code}}
    if "/messages" in path:
        stop = "max_tokens" if answer.cut_off else "end_turn"
        message = {"id": "1", "type": "message", "role": "assistant", "model": "scripted", "stop_reason": stop}
        content = [{"type": "text", "text": answer.text}]
        return message | {"content": content, "usage": {"input_tokens": 1000, "output_tokens": 200}}
    if ":generateContent" in path:
        content = {"role": "model", "parts": [{"text": answer.text}]}
        return {
            "candidates": [{"content": content, "finishReason": "MAX_TOKENS" if answer.cut_off else "STOP"}],
            "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 200},
        }
    message = {"role": "assistant", "content": answer.text}
    choice = {"index": 0, "message": message, "finish_reason": "length" if answer.cut_off else "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 200, "total_tokens": 1200}
    return {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage}


class Server:
    """Each entry of the script is a text, an `Answer`, or a function from the request to either."""

    def __init__(self, *script):
        self.script, self.requests, lock = list(script), [], threading.Lock()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with lock:
                    server.requests.append(request := Request(self.path, dict(self.headers), body))
                    answer = server.script.pop(0) if server.script else Answer("the script has ended", 400)
                answer = answer(request) if callable(answer) else answer
                answer = Answer(answer) if isinstance(answer, str) else answer
                if answer.status:
                    content = answer.raw or json.dumps(_body(self.path, answer)).encode()
                    self.send_response(answer.status)
                    for name, value in {"Content-Type": "application/json", **answer.headers}.items():
                        self.send_header(name, value)
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *args):
                pass

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.http.server_port}"

    def __enter__(self):
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.http.shutdown()
        self.http.server_close()
