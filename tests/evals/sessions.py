"""Made-up traces in AgentX's format."""

import json

BLOCK = 64


def _call(time_s, hashes):
    return {
        "type": "n",
        "t": time_s,
        "model": "m",
        "in": BLOCK * len(hashes),
        "out": 16,
        "hash_ids": hashes,
        "api_time": 0.05,
    }


def growing_session(name, first_blocks, turns, growth, pause_s=1.0, subagent_every=0):
    """Each turn adds `growth` blocks to the conversation. A sub-agent makes two calls in one of its own."""
    requests = []
    for turn in range(turns):
        time_s = turn * pause_s
        requests.append(_call(time_s, list(range(1, 1 + first_blocks + turn * growth))))
        if subagent_every and turn % subagent_every == subagent_every - 1:
            own = [1_000_000 * (turn + 1) + block for block in range(6)]
            calls = [_call(time_s + 0.2 * pause_s, own[:4]), _call(time_s + 0.5 * pause_s, own)]
            agent = {"agent_id": f"agent_{turn}", "subagent_type": "Explore", "status": "completed", "models": ["m"]}
            requests.append({"type": "subagent", "t": time_s + 0.1 * pause_s, **agent, "requests": calls})
    return {"id": name, "models": ["m"], "block_size": BLOCK, "hash_id_scope": "local", "requests": requests}


def write_traces(folder, sessions):
    folder.mkdir(exist_ok=True)
    for session in sessions:
        (folder / f"{session['id']}.json").write_text(json.dumps(session))
    return folder
