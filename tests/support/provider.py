"""A loopback server that stands for the user's own provider, or for any other service that an agent calls."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(ThreadingHTTPServer):
    """Keeps each request's path and key. It answers with an embedding, and with the chat reply "hosted"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("api-key") or self.headers.get("x-api-key") or self.headers.get("Authorization", "")
        self.server.seen.append((self.path.partition("?")[0], key.removeprefix("Bearer ")))
        choices = [{"index": 0, "message": {"role": "assistant", "content": "hosted"}, "finish_reason": "stop"}]
        body = json.dumps({"data": [{"index": 0, "embedding": [0.5]}], "choices": choices, "model": "m"}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass
