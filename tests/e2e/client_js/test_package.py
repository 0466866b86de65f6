"""The npm tarball, installed in an empty project, and the manual's examples run there."""

import asyncio
import gzip
import json
import re
import subprocess

import pytest

from tests.e2e.client_js.driver import PACKAGE

pytestmark = pytest.mark.extended

TOOLS = PACKAGE / "node_modules" / ".bin"
MANUAL = (PACKAGE.parent / "docs" / "browser.md").read_text()
SCRIPT, *FUNCTIONS = re.findall(r"```ts\n(.*?)```", MANUAL, re.DOTALL)
COMPONENTS = re.findall(r"```tsx\n(.*?)```", MANUAL, re.DOTALL)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """It has the tarball and its dependencies, and none of the optional peers."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "package.json").write_text('{"type": "module"}')
    # The package's own scripts would rebuild `dist` while other tests read it.
    tarball = run("npm", "pack", "--ignore-scripts", PACKAGE, cwd=directory).split()[-1]
    run("npm", "install", "--prefer-offline", "--no-audit", "--no-fund", tarball, cwd=directory)
    for number, source in enumerate([SCRIPT, *FUNCTIONS]):
        (directory / f"example{number}.ts").write_text(source)
    return directory


def test_it_type_checks_with_nothing_else_installed(project):
    options = {"strict": True, "module": "nodenext", "target": "es2022", "noEmit": True}
    options["skipDefaultLibCheck"] = True  # TypeScript's own declarations; ours are checked
    (project / "tsconfig.json").write_text(
        json.dumps({"compilerOptions": options, "include": ["*.ts"]})
    )

    assert run(TOOLS / "tsc", cwd=project) == ""
    assert not (project / "node_modules" / "react").exists()


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ('export { connect } from "stepwire";', 18_000),
        ('export { useSession } from "stepwire/react";', 18_000),
        ('export * from "stepwire";', 18_500),
    ],
    ids=["connect", "useSession", "everything"],
)
def test_the_first_download_is_small_and_lacks_ably_js(project, tmp_path, source, limit):
    (project / "entry.js").write_text(source)
    options = ["--bundle", "--minify", "--splitting", "--format=esm", "--external:react"]
    run(TOOLS / "esbuild", "entry.js", *options, f"--outdir={tmp_path}", cwd=project)

    on_demand, first = sorted(tmp_path.iterdir())
    assert f'import("./{on_demand.name}")' in first.read_text()
    assert f'from"./{on_demand.name}"' not in first.read_text()
    assert len(gzip.compress(first.read_bytes())) <= limit
    assert len(gzip.compress(on_demand.read_bytes())) <= 46_000


@pytest.mark.asyncio(loop_scope="module")
async def test_the_manuals_first_example_prints_the_reply(project, stack):
    stack.model.on("Where is my order?", "On its way.")
    source = SCRIPT.replace("http://127.0.0.1:8000", stack.gateway.url)
    closing = """
    const closeAtTheEnd = ({ runs }) => runs[0]?.status === "complete" && session.close();
    session.subscribe(closeAtTheEnd);
    closeAtTheEnd(session.snapshot);
    """
    (project / "main.js").write_text(source + closing)

    printed = await asyncio.to_thread(run, "node", "main.js", cwd=project)

    assert printed.endswith("On its way.\n")


@pytest.mark.parametrize(
    ("name", "markup"), [("Status", "<p>0 messages</p>"), ("Ask", "<button>ready</button>")]
)
def test_the_manuals_components_render_on_a_server_without_connecting(tmp_path, name, markup):
    (component,) = (source for source in COMPONENTS if f"function {name}(" in source)
    source = component + (
        'import { renderToStaticMarkup } from "react-dom/server";\n'
        "globalThis.fetch = () => process.exit(1);\n"
        f'console.log(renderToStaticMarkup(<{name} name="a" />));'
    )
    (tmp_path / "status.tsx").write_text(source)
    script = run(TOOLS / "esbuild", "status.tsx", "--jsx=automatic", cwd=tmp_path)

    assert run("node", "--input-type=module", "--eval", script, cwd=PACKAGE) == f"{markup}\n"


@pytest.mark.parametrize("peer", ["ai", "@ai-sdk/react", "@ag-ui/client"])
def test_a_peers_range_begins_at_the_version_that_is_tested(peer):
    """Even patch releases of these add to their protocols."""
    ranges = json.loads((PACKAGE / "package.json").read_text())["peerDependencies"]
    installed = json.loads((PACKAGE / "node_modules" / peer / "package.json").read_text())

    assert ranges[peer] == f"^{installed['version']}"
