// The conversation, and the controls around it.

import { Answer } from "./answer.js";
import * as api from "./api.js";
import { element } from "./dom.js";
import { readFile, withFiles } from "./files.js";

const LOADING_POLL_MS = 1000;
const FOLLOW_PIXELS = 80; // the view follows an answer unless the reader has scrolled further up
const $ = (id) => document.getElementById(id);

let messages = [];
let files = [];
let running = null; // the AbortController of the answer that is being written

function notify(message = "") {
  Object.assign($("notice"), { textContent: message, hidden: !message });
}

function report(error) {
  const locked = error.status === 401;
  $("login").hidden = !locked;
  $("composer").hidden = locked;
  if (locked) $("key").focus();
  else notify(error instanceof TypeError ? "The server cannot be reached. Is it still running?" : error.message);
}

function updateControls() {
  const chips = files.map((file) => {
    const onclick = () => setFiles(files.filter((other) => other !== file));
    return element("button", [`${file.name} ✕`], { type: "button", title: "Remove this file", onclick });
  });
  $("files").replaceChildren(...chips);
  $("send").disabled = !$("model").value || !$("prompt").value.trim();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  const room = Number($("model").selectedOptions[0]?.dataset.room);
  $("context").textContent = room ? `There is room for ${room.toLocaleString("en")} tokens.` : "";
}

function setFiles(list) {
  files = list;
  updateControls();
}

async function addFiles(list) {
  const results = await Promise.allSettled([...list].map(readFile));
  notify(results.flatMap(({ reason }) => (reason ? [`${reason.message}.`] : [])).join(" "));
  setFiles([...files, ...results.flatMap(({ value }) => value ?? [])]);
}

async function connect() {
  try {
    const options = (await api.models()).map(({ id, max_model_len: room }, i) => {
      const option = element("option", [i ? `Index: ${id}` : id], { value: id });
      option.dataset.room = room;
      return option;
    });
    if (!$("model").value) $("model").replaceChildren(...options);
    $("login").hidden = true;
    $("composer").hidden = false;
    $("prompt").focus();
    notify();
  } catch (error) {
    report(error);
    if (error.status === 401 && $("key").value) notify("That is not this server's API key.");
    if (error.status === 503) setTimeout(connect, LOADING_POLL_MS);
  }
  updateControls();
}

function keepingInView(change) {
  const view = $("scroller");
  const follows = view.scrollHeight - view.scrollTop - view.clientHeight < FOLLOW_PIXELS;
  change();
  if (follows) view.scrollTop = view.scrollHeight;
}

async function send() {
  const [text, added, history, answer] = [$("prompt").value.trim(), files, messages, new Answer()];
  const question = { role: "user", content: withFiles(added, text) };
  const chips = element("div", added.map(({ name }) => element("span", [name])), { className: "files" });
  const bubble = element("article", [chips, element("p", [text])], { className: "question" });
  $("messages").append(bubble, answer.node);
  $("prompt").value = "";
  running = new AbortController();
  notify();
  setFiles([]);
  answer.node.scrollIntoView();
  let [frame, remark] = [0, ""];
  try {
    for await (const chunk of api.answer($("model").value, [...history, question], running.signal)) {
      answer.add(chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => keepingInView(() => answer.draw()));
    }
  } catch (error) {
    remark = error.name === "AbortError" ? "Stopped" : "Cut short";
    if (error.name !== "AbortError") report(error);
  }
  running = null;
  keepingInView(() => answer.end(remark));
  if (answer.text || answer.reasoning || !remark) {
    history.push(question, { role: "assistant", content: answer.text, reasoning_content: answer.reasoning });
  } else if (history === messages) {
    // Nothing came of it, so the question goes back to where it can be changed or sent again.
    bubble.remove();
    answer.node.remove();
    $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
    files = [...added, ...files];
  }
  updateControls();
}

function startOver() {
  running?.abort();
  messages = [];
  $("messages").replaceChildren();
  $("prompt").focus();
  notify();
  updateControls();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running && !$("send").disabled) send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  api.setKey($("key").value.trim());
  connect();
};
$("prompt").oninput = $("model").onchange = updateControls;
$("stop").onclick = () => running?.abort();
$("new").onclick = startOver;
$("attach").onclick = () => $("picker").click();
$("picker").onchange = () => addFiles($("picker").files).then(() => ($("picker").value = ""));
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
connect();
