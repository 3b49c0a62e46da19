"""Each validator is also shown a broken copy, so that a pass means something."""

import json
import os
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import jsonschema
import pytest
import yaml

import pool
from tests.support.receiver import Receiver
from tests.support.validators import ROOT, fetched, validator

DEPLOY = ROOT / "deploy"
CHECK_KEDA = """
import sys, yaml
from cloudcoil.models.keda import v1alpha1
for given in yaml.safe_load_all(open(sys.argv[1])):
    model = getattr(v1alpha1, given["kind"]).model_validate(given)
    assert model.model_dump(by_alias=True, exclude_unset=True) == given, "a field is not known"
"""


def holds_and_can_fail(command, file, text, right, wrong, **options):
    assert right in text
    for content, is_valid in [(text, True), (text.replace(right, wrong), False)]:
        file.write_text(content)
        done = subprocess.run([*command, file], capture_output=True, text=True, **options)
        assert (done.returncode == 0) == is_valid, done.stdout + done.stderr


def manifests(name):
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())}


def test_app_json_fits_herokus_schema():
    schema = json.loads(fetched("heroku/app-json.schema.json").read_text())
    manifest = json.loads((ROOT / "app.json").read_text())
    jsonschema.validate(manifest, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest | {"formation": {"worker": {"count": 1}}}, schema)


def test_herokus_settings_relay_and_leave_most_of_20_connections_during_a_deploy(project):
    manifest = json.loads((ROOT / "app.json").read_text())
    processes = {line.partition(":")[0] for line in (ROOT / "Procfile").read_text().splitlines()}
    assert manifest["formation"].keys() <= processes
    with Receiver() as receiver:
        asked = {
            "RELAY_ROUTES__WEBHOOK__TO": receiver.url,
            "RELAY_ROUTES__WEBHOOK__SECRET": "whsec_" + "A" * 32,
        }
        project.environment |= {name: it.get("value") or asked[name] for name, it in manifest["env"].items()}
        for _ in ("old dyno", "new dyno"):
            project.start()
        project.send(1)
        project.wait_until(lambda: receiver.requests)
    assert "webhook-signature" in receiver.requests[0].headers
    ours = "SELECT count(*) FROM pg_stat_activity WHERE (datname, application_name) = (%s, 'relay')"
    project.wait_until(lambda: project.db.execute(ours, [project.db.info.dbname]).fetchone() == (6,))


def test_the_dockerfile_passes_hadolint_and_copies_only_what_exists(tmp_path):
    text = (DEPLOY / "docker/Dockerfile").read_text()
    holds_and_can_fail(
        [validator("hadolint")], tmp_path / "Dockerfile", text, '["relay", "run"]', "relay run"
    )
    copies = [
        line.split()[1:-1] for line in text.splitlines() if line.startswith("COPY") and "--from" not in line
    ]
    sent = (DEPLOY / "docker/Dockerfile.dockerignore").read_text().split()
    assert [
        name for names in copies for name in names if not (ROOT / name).exists() or f"!{name}" not in sent
    ] == []


def test_the_manifests_fit_kubernetes_schema(tmp_path):
    text = (DEPLOY / "kubernetes/relay.yaml").read_text()
    command = [validator("kubernetes-validate"), "--strict", "--no-warn"]
    holds_and_can_fail(command, tmp_path / "relay.yaml", text, "livenessProbe", "livelinessProbe")


def test_the_scaler_fits_kedas_schema(tmp_path):
    text = (DEPLOY / "kubernetes/keda.yaml").read_text()
    environment = os.environ | {"PYTHONPATH": str(fetched("keda"))}
    command = [sys.executable, "-S", "-c", CHECK_KEDA]
    holds_and_can_fail(
        command, tmp_path / "keda.yaml", text, "minReplicaCount", "minReplicas", env=environment
    )


def test_the_pods_commands_and_settings_start_a_host_that_answers_every_probe(project):
    found = manifests("relay.yaml")
    pod, settings = found["Deployment"]["spec"]["template"]["spec"], found["ConfigMap"]["data"]["relay.toml"]
    [migrate], [relay] = pod["initContainers"], pod["containers"]
    assert tomllib.loads(settings)["shutdown_timeout"] + 5 <= pod["terminationGracePeriodSeconds"]
    assert relay["ports"] == [{"name": "health", "containerPort": tomllib.loads(settings)["health"]["port"]}]

    project.settings(settings.replace("billing.example", "127.0.0.1"))
    project.cli(*[word.removeprefix("/etc/relay/") for word in migrate["command"][1:]])
    arguments = [word.removeprefix("/etc/relay/") for word in relay["command"][2:]]
    host = project.start(*arguments, health__port=0, health__address="127.0.0.1")
    host.wait_for_event("host.ready")
    port = host.wait_for_event("health.listening")["port"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{relay[probe]['httpGet']['path']}") as reply:
            assert json.load(reply)["healthy"]

    [check] = [
        line for line in (DEPLOY / "docker/Dockerfile").read_text().splitlines() if "HEALTHCHECK" in line
    ]
    _, *arguments = json.loads(check.partition("CMD")[2])
    subprocess.run([sys.executable, *arguments], env={"RELAY_HEALTH__PORT": str(port)}, check=True)
    assert host.stop() == 0


def test_the_unit_passes_systemd_analyze_and_has_all_that_a_generated_one_has(tmp_path):
    text = (DEPLOY / "systemd/relay.service").read_text()
    generated = pool.systemd_unit(
        "outbox-relay", ["/opt/relay/bin/relay", "run"], directory=Path("/etc/relay")
    )
    assert set(generated.splitlines()) <= set(text.splitlines())
    command = [validator("systemd-analyze"), "verify", "--recursive-errors=no"]
    runnable = text.replace("/opt/relay/bin/relay", sys.executable)
    holds_and_can_fail(command, tmp_path / "relay.service", runnable, "ProtectHome", "ProtectHouse")
