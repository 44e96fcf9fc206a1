"""The one function that runs on an endpoint.

It is registered as text, so it stands alone and runs on any Python that an endpoint can. Changing it
changes its id, which every allow-list then has to learn.
"""


def campaign_remote(request: object, campaign: "str | list[str]" = "campaign") -> object:
    import json
    import os
    import subprocess
    import tempfile

    program, *rest = [campaign] if isinstance(campaign, str) else campaign
    command = [os.path.expanduser(program), *rest, "remote", "handle"]
    # Files, not pipes: something that the command leaves running would keep a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            done = subprocess.run(command, input=json.dumps(request).encode(), stdout=out, stderr=err)
        except OSError as error:
            why = f"cannot be started ({error.strerror})"
        else:
            out.seek(0)
            for line in reversed(out.read().splitlines()):  # a wrapper may print more
                if line.startswith(b'{"version"'):
                    return json.loads(line)
            err.seek(0)
            said = err.read().decode(errors="replace")[-500:].strip()
            why = f"gave no reply and exited {done.returncode} ({said})"
    advice = "set the endpoint's `campaign` to the full path of an up-to-date one"
    return {"version": 1, "ok": False, "code": 1, "error": f"on the site, {program} {why}; {advice}"}
