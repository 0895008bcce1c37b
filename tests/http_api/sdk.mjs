// E2B's JavaScript SDKs, call by call. test_other_clients.py runs it.
import assert from "node:assert/strict";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { Sandbox } from "e2b";

const box = await Sandbox.create({ metadata: { from: "js é" }, envs: { GIVEN: "yes" } });
const listed = await Sandbox.list({ query: { metadata: { from: "js é" } } }).nextItems();
assert.deepEqual(listed.map((one) => one.sandboxId), [box.sandboxId]);
assert.equal((await box.commands.run("echo $GIVEN $PWD")).stdout, "yes /home/user\n");
await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(box.commands.run("id", { user: "root" }), /allowUsers/);

const cat = await box.commands.run("cat", { background: true, stdin: true });
await box.commands.sendStdin(cat.pid, "typed");
await box.commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "typed");

let shown = "";
const onData = (data) => void (shown += Buffer.from(data));
const terminal = await box.pty.create({ cols: 100, rows: 30, onData });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 100/);

let resolve;
const changed = new Promise((given) => (resolve = given));
const watch = await box.files.watchDir(".", resolve);
await box.files.write([{ path: "a/é", data: "one" }, { path: "a/two", data: new Blob(["two"]) }]);
assert.equal((await changed).name, "a");
await watch.stop();
assert.deepEqual((await box.files.list("a")).map((one) => one.name), ["two", "é"]);
assert.equal(await (await fetch(await box.downloadUrl("a/é"))).text(), "one");

await box.pause();
assert.equal(await box.isRunning(), false);
assert.equal(await (await Sandbox.connect(box.sandboxId)).files.read("a/two"), "two");
await box.kill();

const interpreter = await Interpreter.create();
await interpreter.runCode("x = 6");
assert.equal((await interpreter.runCode("x * 7")).text, "42");
const context = await interpreter.createCodeContext();
assert.equal((await interpreter.runCode("x", { context })).error.name, "NameError");
await interpreter.kill();
console.log("done");
