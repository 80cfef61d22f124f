"""An OpenAI-like server that lacks what it is told to lack, and has the faults that it is told to have."""

import json
import math
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        if self.path in server.lacks:
            self.reply(404, "<html>Not found</html>")
        elif self.path == "/health":
            self.reply(503 if "unwell" in server.faults else 200, "")
        elif self.path == "/cluster":
            replicas = [{"rank": rank, "state": "ready"} for rank in (0, 1)]
            self.reply(200, {"replicas": replicas, "invariant_routing": server.routing})
        elif self.admitted():
            self.reply(200, {"data": [{"id": "mock", "max_model_len": server.context}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            self.number, tries = len(server.bodies), server.bodies.count(body)
        if not self.admitted():
            return
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        listed = isinstance(prompt, list) and not isinstance(prompt[0], int)
        prompts = prompt if listed else [prompt]
        needs = {self.path, *body, "text" if isinstance(prompts[0], str) else "ids", listed and "lists"}
        prompts = [
            [len(word) for word in each.split()] if isinstance(each, str) else each for each in prompts
        ]
        if lacking := needs & server.lacks:
            self.reply(400, {"error": {"message": f"no {min(lacking)}"}})
        elif any(
            len(ids) + body["max_tokens"] > server.context or max(ids) >= server.vocab for ids in prompts
        ):
            self.reply(400, {"error": {"message": "out of range"}})
        elif "busy" in server.faults and self.number % 5 == 0 and tries <= 3:  # or one may always be fifth
            self.reply(429, "", {"Retry-After": "0"})
        elif "garbage" in server.faults:
            self.reply(200, "<html>Sign in</html>")
        else:
            self.answer({k: value for k, value in body.items() if k not in server.ignores}, prompts)

    def admitted(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self.reply(401, {"error": {"message": "Bad key."}})
            return False
        return True

    def answer(self, body, prompts):
        server = self.server
        with server.lock:
            server.running += 1
        if "crowd" in server.faults:
            time.sleep(0.05)
        with server.lock:
            crowded, server.running = server.running > 1, server.running - 1
            key = str([prompts, body.get("cache_salt")])
            warm = key in server.seen and "cache" not in server.lacks
            server.seen.add(key)
        now = {"list": len(prompts) > 1, "crowd": crowded, "warm": warm}
        now |= {"stream": body.get("stream"), "echo": body.get("echo")}
        off = any(now.get(fault) for fault in server.faults)
        rank = self.number % 2 if "wander" in server.faults else 0
        headers = {} if "/cluster" in server.lacks else {"x-samebits-rank": str(rank)}
        envelope = {"system_fingerprint": f"fp_{rank if 'mixed' in server.faults else 0}"}
        usage = {"prompt_tokens": len(prompts[0]), "prompt_tokens_details": {"cached_tokens": 8 * warm}}
        answers = [self.generate(body, prompt, off) for prompt in prompts]
        if body.get("stream"):
            chunks = [
                envelope | {"choices": [self.choice(body, 0, prompts[0], [each])]} for each in answers[0]
            ]
            chunks.append(envelope | {"choices": [{"index": 0, "finish_reason": "length"}]})
            if "breaks" in server.faults:
                chunks[1:] = [{"error": {"message": "The worker died."}}]
            text = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\r\n\r\n"
            self.reply(200, ": hello\n\n" + text, headers | {"Content-Type": "text/event-stream"})
        else:
            choices = [self.choice(body, i, prompts[i], answer) for i, answer in enumerate(answers)]
            self.reply(200, envelope | {"choices": choices[::-1], "usage": usage}, headers)

    def generate(self, body, prompt, off):
        """A fault moves the third logprob by one bit or, where there are none, changes the third token."""
        ids = list(prompt)
        seed = body.get("seed", self.number) if body["temperature"] else 0
        for _ in range(0 if "mute" in self.server.faults else body["max_tokens"]):
            ids.append(zlib.crc32(str([ids, seed]).encode()) % self.server.vocab)
        entries = [(token, -zlib.crc32(str(ids[: i + 1]).encode()) / 2**30) for i, token in enumerate(ids)]
        at = len(ids) - 14 if body.get("echo") else len(prompt) + 2
        if off and at < len(entries):
            token, logprob = entries[at]
            entries[at] = (
                (token, math.nextafter(logprob, 0)) if body.get("logprobs") else (token + 1, logprob)
            )
        return entries if body.get("echo") else entries[len(prompt) :]

    def choice(self, body, index, prompt, entries):
        names = [f" t{token}" for token, _ in entries]
        logprobs = [logprob for _, logprob in entries]
        if "messages" in body:
            choice = {"delta" if body.get("stream") else "message": {"content": "".join(names)}}
            scores = {"content": [{"token": n, "logprob": p} for n, p in zip(names, logprobs, strict=True)]}
        else:
            choice, scores = {"text": "".join(names)}, {"tokens": names, "token_logprobs": logprobs}
        if body.get("return_token_ids"):
            choice |= {"token_ids": [token for token, _ in entries], "prompt_token_ids": prompt}
        return choice | {"index": index, "logprobs": scores if body.get("logprobs") else None}

    def reply(self, status, body, headers=()):
        with suppress(ConnectionError):
            self.send_response(status)
            for header in dict(headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def mock_server(*, lacks=(), ignores=(), faults=(), key=None, context=4096, vocab=1000, routing="rank0"):
    with MockServer(("127.0.0.1", 0), Handler) as server:
        server.lacks, server.ignores, server.faults = set(lacks), set(ignores), set(faults)
        server.key, server.context, server.vocab, server.routing = key, context, vocab, routing
        server.lock, server.running, server.seen, server.bodies = threading.Lock(), 0, set(), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
