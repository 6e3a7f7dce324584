"""A stand-in for an OpenAI-compatible endpoint, on loopback."""

import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-not-for-logs"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers["Authorization"], body))
        answer = self.server.answer(body)
        if isinstance(answer, int | tuple):
            status, message = (answer, KEY) if isinstance(answer, int) else answer
            reply = {"error": {"message": message}}
        else:
            status, reply = 200, {"choices": [{"message": {"content": answer}} if isinstance(answer, str) else answer]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def endpoint_of(answer=None):
    """`answer` takes a request's body, and gives a text, a choice, a status, or a status and a message."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as endpoint:
        endpoint.answer, endpoint.calls = answer, []
        endpoint.where = {"url": f"http://127.0.0.1:{endpoint.server_port}/v1", "model": "m"}
        threading.Thread(target=endpoint.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield endpoint
        finally:
            endpoint.shutdown()


def writing(*tokens, apart=0):
    """A model as vLLM serves it. A token is a text, or the chances of several, of which the first is written.

    A reasoning parser takes the first `apart` of them into a field.
    """

    def answer(body):
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        chances = [token if isinstance(token, dict) else {token: 1} for token in tokens[:limit]]
        texts = [next(iter(each)) for each in chances]
        tops = ([{"token": text, "logprob": math.log(chance)} for text, chance in each.items()] for each in chances)
        return {
            "message": {"reasoning": "".join(texts[:apart]) or None, "content": "".join(texts[apart:]) or None},
            "finish_reason": "length" if limit and len(tokens) >= limit else "stop",
            "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]} if body.get("logprobs") else None,
        }

    return answer
