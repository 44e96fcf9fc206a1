"""Globus Auth, Compute and Transfer on loopback. Replies are what the real clients accept, not captures."""

import base64
import json
import os
import re
import shutil
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

CLIENT, SECRET = str(uuid.UUID(int=1)), "secret-of-the-client"
ENDPOINT, NEAR, FAR = (str(uuid.UUID(int=number)) for number in (2, 3, 4))
TOKEN = "token-for-"
_SERVERS = {"facd7ccc": "funcx_service", "transfer.api": "transfer.api.globus.org"}
_KEY = rsa.generate_private_key(65537, 2048)


class Trouble(Exception):
    def __init__(self, status, code="Error", **more):
        self.status, self.body = status, {"code": code, "message": f"scripted {code}", **more}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        body = json.loads(raw) if raw.startswith("{") else dict(parse_qsl(raw or url.query))
        try:
            with self.server.globus.lock:
                status, answer = 200, self.server.globus.serve(url.path, body, self.headers["Authorization"])
        except Trouble as trouble:
            status, answer = trouble.status, trouble.body
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Globus:
    """`before` and `after` map a route's name to troubles, each of which is raised once."""

    def __init__(self, folder, collections):
        self.folder, self.collections = folder, collections
        self.lock = threading.Lock()
        self.before, self.after = {}, {}
        self.worker = None
        self.online, self.revoked, self.oldest_sdk, self.allowed = True, False, "1.0.0", None
        self.needs_consent = set()
        self.functions, self.submissions, self.tasks, self.transfers = {}, [], [], {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.globus = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def serve(self, path, body, authorization):
        routes = {
            "/.well-known/openid-configuration": self.openid,
            "/jwk.json": self.keys,
            "/v2/oauth2/token": self.token,
            "/v2/version": self.version,
            "/v3/functions": self.register,
            "/v2/endpoints/(.+)/status": self.endpoint,
            "/v3/endpoints/(.+)/submit": self.submit,
            "/v2/tasks/(.+)": self.result,
            "/v0.10/submission_id": self.submission_id,
            "/v0.10/transfer": self.transfer,
            "/v0.10/task/(.+)": self.task,
            "/v0.10/operation/endpoint/(.+)/stat": self.stat,
            "/v0.10/operation/endpoint/(.+)/rename": self.rename,
        }
        route, match = next((routes[key], found) for key in routes if (found := re.fullmatch(key, path)))
        if route == self.token:
            body["authorization"] = authorization
        elif route not in (self.openid, self.keys) and (self.revoked or TOKEN not in (authorization or "")):
            raise Trouble(401, "AuthenticationFailed")
        if self.before.get(route.__name__):
            raise self.before[route.__name__].pop(0)
        answer = route(body, *match.groups())
        if self.after.get(route.__name__):
            raise self.after[route.__name__].pop(0)
        return answer

    def openid(self, _):
        return {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/jwk.json",
            "id_token_signing_alg_values_supported": ["RS512"],
        }

    def keys(self, _):
        return {"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(_KEY.public_key(), as_dict=True)]}

    def token(self, form):
        """A test's browser hands back the scopes of the login link as its code."""
        is_client = form["grant_type"] == "client_credentials"
        good = "Basic " + base64.b64encode(f"{CLIENT}:{SECRET}".encode()).decode()
        if form["authorization"] != good if is_client else self.revoked and "refresh_token" in form:
            raise Trouble(400, "invalid_grant")
        self.revoked = False
        scopes = form.get("scope") or form.get("code") or form["refresh_token"]
        self.needs_consent -= {collection for collection in self.needs_consent if collection in scopes}
        granted = {}
        for scope in re.sub(r"\[.*?\]", "", scopes).split():
            server = next((name for mark, name in _SERVERS.items() if mark in scope), "auth.globus.org")
            granted.setdefault(server, set()).add(scope)
        first, *others = (
            {"resource_server": server, "access_token": TOKEN + server, "token_type": "Bearer"}
            | {"scope": " ".join(names), "expires_in": 3600}
            | ({} if is_client else {"refresh_token": " ".join(names)})
            for server, names in sorted(granted.items())
        )
        claims = {
            "sub": CLIENT,
            "aud": form.get("client_id", CLIENT),
            "iss": self.url,
            "exp": time.time() + 3600,
        }
        return first | {"other_tokens": others, "id_token": jwt.encode(claims, _KEY, "RS512")}

    def version(self, _):
        return {"min_sdk_version": self.oldest_sdk, "min_ep_version": "1.0.0"}

    def register(self, body):
        assert body["serialized"] is False
        buffer = f"st\n{body['function_name']}:{body['function_code']}"
        self.functions[function := str(uuid.uuid4())] = f"{len(buffer)}\n{buffer}"
        return {"function_uuid": function}

    def endpoint(self, _, endpoint):
        return {"status": "online" if self.online else "offline"}

    def submit(self, body, endpoint):
        [(function, [payload])] = body["tasks"].items()
        if endpoint != ENDPOINT or function not in self.functions:
            raise Trouble(404, "ENDPOINT_NOT_FOUND" if endpoint != ENDPOINT else "FUNCTION_NOT_FOUND")
        if self.allowed is not None and function not in self.allowed:
            raise Trouble(403, "FUNCTION_NOT_PERMITTED")
        self.submissions.append(body)
        self.tasks.append(task := str(uuid.uuid4()))
        if self.worker:
            order = {
                "id": task,
                "buffer": self.functions[function] + payload,
                "result_serializers": body["result_serializers"],
                "answer": str(self.folder / f"{task}.json"),
                "env": dict(os.environ),
            }
            print(json.dumps(order), file=self.worker.stdin, flush=True)
        return {"tasks": {function: [task]}}

    def result(self, _, task):
        answer = self.folder / f"{task}.json"
        return {
            "task_id": task,
            **(json.loads(answer.read_text()) if answer.exists() else {"status": "running"}),
        }

    def place(self, collection, path):
        if collection in self.needs_consent:
            scope = f"urn:globus:auth:scope:transfer.api.globus.org:all[*https://auth.globus.org/scopes/{collection}/data_access]"
            raise Trouble(403, "ConsentRequired", required_scopes=[scope])
        return self.collections[collection] / path.lstrip("/")

    def stat(self, query, collection):
        if not (place := self.place(collection, query["path"])).exists():
            raise Trouble(404, "NotFound")
        return {"type": "dir" if place.is_dir() else "file"}

    def rename(self, body, collection):
        self.stat({"path": body["old_path"]}, collection)
        self.place(collection, body["old_path"]).rename(self.place(collection, body["new_path"]))
        return {"code": "FileRenamed"}

    def submission_id(self, _):
        return {"value": str(uuid.uuid4())}

    def transfer(self, body):
        self.transfers.setdefault(
            body["submission_id"], {"status": "ACTIVE", "nice_status": "OK", "request": body}
        )
        return {"task_id": body["submission_id"]}

    def task(self, _, task):
        if task not in self.transfers:
            raise Trouble(404, "TaskNotFound")
        return self.transfers[task]

    def copy(self, request):
        """Returns the files that had to be sent, since they were missing or different."""
        sent = []
        for item in request["DATA"]:
            origin = self.place(request["source_endpoint"], item["source_path"])
            target = self.place(request["destination_endpoint"], item["destination_path"])
            assert item.get("recursive", origin.is_dir()) == origin.is_dir()
            for file in filter(os.path.isfile, sorted(origin.rglob("*")) if origin.is_dir() else [origin]):
                twin = target / file.relative_to(origin)
                if not twin.exists() or twin.read_bytes() != file.read_bytes():
                    twin.parent.mkdir(parents=True, exist_ok=True)
                    sent.append(shutil.copy(file, twin))
        return sent

    def end_transfer(self, status="SUCCEEDED", spoil=lambda sent: None):
        """End the one transfer that is under way."""
        with self.lock:
            [task] = [task for task in self.transfers.values() if task["status"] in ("ACTIVE", "INACTIVE")]
            spoil(sent := self.copy(task["request"]))
            fatal = {"description": "quota exceeded"} if status == "FAILED" else None
            task.update(status=status, nice_status=None, fatal_error=fatal)
            return sent
