"""A channel on paper: writes deliveries in Ably's JSON form, and what history would keep."""

import json

from stepwire.wire.identity import AGENT_ID

UPDATE, APPEND = 1, 5
ALICE = "alice~acrs"


def headers(**values):
    """Transport headers: `run_id` becomes `run-id`, and what is not text becomes JSON."""
    return {
        name.replace("_", "-"): value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value is not None
    }


class Channel:
    def __init__(self):
        self.live = []
        self._clock = 0

    def publish(self, name, sender, transport, codec=None, data=None, **extras):
        self._clock += 1
        ai = {"transport": transport} | ({"codec": codec} if codec else {})
        raw = {"serial": f"{self._clock:04}", "timestamp": self._clock, "name": name}
        raw |= {"clientId": sender, "extras": {"ai": ai, **extras}}
        return self.deliver(raw if data is None else raw | {"data": data})

    def change(self, stream, text, status="streaming", action=APPEND):
        self._clock += 1
        ai = stream["extras"]["ai"]
        extras = {"ai": ai | {"transport": ai["transport"] | {"status": status}}}
        version = {"serial": f"{self._clock:04}"}
        return self.deliver(
            stream | {"action": action, "version": version, "data": text, "extras": extras}
        )

    def deliver(self, raw):
        self.live.append(raw)
        return raw

    def agent(self, name, run, *, sender=AGENT_ID, **transport):
        return self.publish(f"ai-{name}", sender, headers(run_id=run, **transport))

    def output(self, run, key, codec, data=None, *, sender=AGENT_ID, **transport):
        transport = headers(run_id=run, codec_message_id=key, **transport)
        extras = {"ephemeral": True} if "transient" in codec else {}
        return self.publish("ai-output", sender, transport, codec, data, **extras)

    def input(self, key, codec, data=None, *, sender=ALICE, **transport):
        transport = headers(**{"event_id": f"event-{key}", "codec_message_id": key} | transport)
        return self.publish("ai-input", sender, transport, codec, data)

    def say(self, key, text, **options):
        return self.input(key, {"kind": "user-message", "partType": "text"}, text, **options)

    def cancel(self, *, sender=ALICE, **transport):
        return self.publish("ai-cancel", sender, headers(**transport))


def history(deliveries):
    """Each message once, at its latest version, in the order of creation."""
    stored = {}
    for raw in deliveries:
        known = stored.get(raw["serial"])
        if raw["extras"].get("ephemeral") or (known and _version(raw) <= _version(known)):
            continue
        if raw.get("action") == APPEND:
            data = known.get("data", "") + raw["data"]
            raw = raw | {"name": known["name"], "action": UPDATE, "data": data}
        stored[raw["serial"]] = raw
    return list(stored.values())


def _version(raw):
    return raw.get("version", raw)["serial"]
