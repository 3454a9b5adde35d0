"""What a command of the doctor gave back."""

import json
from dataclasses import dataclass

# What a shared test machine may truly have, and no test plants.
AMBIENT = {"memory.shm", "memory.paging", "memory.oom-kills"}


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def having(self, *statuses):
        return {f["id"] for f in self.json["findings"] if f["status"] in statuses}

    @property
    def alarms(self):
        return self.having("warn", "fail")

    def finding(self, id):
        found = [f for f in self.json["findings"] if f["id"] == id]
        assert found, f"no {id} in {self.json['findings']}"
        return found[0]

    def refused(self, words, status=2):
        assert (self.status, self.out) == (status, ""), self
        assert self.err.count("\n") == 1 and words in self.err, self.err
        return True
