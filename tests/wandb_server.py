"""A stand-in for W&B's server on loopback. It answers the client's GraphQL operations, file stream and uploads.

It keeps what a server keeps: a run's config, summary, files and history, whose lines the client sends with offsets.
"""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY, KEY = "team", "0" * 40


@dataclass
class Run:
    facts: dict = field(default_factory=dict)
    lines: dict = field(default_factory=lambda: defaultdict(dict))  # by file and offset
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines["wandb-history.jsonl"].items())]

    @property
    def summary(self):
        return json.loads(self.lines["wandb-summary.json"].get(0, "{}"))


class Server(ThreadingHTTPServer):
    """`refusal(path)` may give a status with which to refuse a request, or 0 to drop the connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.uploads, self.views, self.committed, self.unknown = {}, {}, [], [], []
        self.refusal = lambda path: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stream(self, name, sent):
        run = self.runs[name]
        for file, chunk in sent.get("files", {}).items():
            run.lines[file].update(enumerate(chunk["content"], chunk["offset"]))
        run.exit_code = sent.get("exitcode", 0) if sent.get("complete") else run.exit_code
        return {"exitcode": None, "limits": {}}

    def graphql(self, sent):
        name = re.search(r"(?:query|mutation)\s+(\w+)", sent["query"])[1]
        given = sent.get("variables") or {}
        if (answer := getattr(self, f"on_{name}", None)) is None:
            self.unknown.append(sent)
            return {"errors": [{"message": f"The stand-in has no {name}"}]}
        return {"data": answer(given | (given.get("input") or {}))}

    def on_Viewer(self, _):
        teams = {"edges": [{"node": {"name": ENTITY}}]}
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": teams}}

    def on_ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def on_RunResumeStatus(self, given):
        if (run := self.runs.get(given["name"])) is None:
            return {"model": {"id": "1", "name": given["project"], "bucket": None}}
        history = [*run.lines["wandb-history.jsonl"].values()]
        bucket = {
            "id": given["name"],
            "name": given["name"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "config": run.facts.get("config", "{}"),
            "wandbConfig": json.dumps({"t": 1}),
            "tags": [],
        }
        return {"model": {"id": "1", "name": given["project"], "bucket": bucket}}

    def on_UpsertBucket(self, given):
        inserted = (name := given.get("name") or given["id"]) not in self.runs
        (run := self.runs.setdefault(name, Run())).facts |= {key: v for key, v in given.items() if v is not None}
        project = {"id": "1", "name": run.facts["project"], "entity": {"id": "1", "name": ENTITY}}
        bucket = {"id": name, "name": name, "displayName": run.facts.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def on_RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": False}}}

    def on_CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def on_ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def on_CreateArtifact(self, given):
        artifact = {
            "id": given["artifactCollectionName"],
            "state": "PENDING",
            "artifactSequence": {"latestArtifact": None},
        }
        return {"createArtifact": {"artifact": artifact}}

    def on_CreateArtifactManifest(self, given):
        file = {"id": "1", "uploadUrl": f"{self.url}/upload/{given['artifactID']}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}

    def on_CreateArtifactFiles(self, given):
        nodes = [
            {
                "uploadUrl": f"{self.url}/upload/{one['artifactID']}/{one['name']}",
                "uploadHeaders": [],
                "artifact": {"id": one["artifactID"]},
            }
            for one in given["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_CommitArtifact(self, given):
        self.committed.append(given["artifactID"])
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": ""}}}

    def on_UpsertView2(self, given):
        self.views.append(given)
        return {"upsertView": {"view": {"id": "1", "name": given["name"]}, "inserted": True}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if (status := server.refusal(self.path)) == 0:
            return
        if status:
            answer = {"errors": [{"message": "refused"}]}
        elif self.command == "PUT":
            answer, server.uploads[self.path.removeprefix("/upload/")] = {}, body
        elif self.path.endswith("/file_stream"):
            answer = server.stream(self.path.split("/")[-2], json.loads(body))
        else:
            answer = server.graphql(json.loads(body))
        content = json.dumps(answer).encode()
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
