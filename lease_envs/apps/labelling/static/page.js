// The labelling page. Whatever a user wrote reaches the page through textContent or value only.
import { make } from "/player/elements.js";
import { Player } from "/player/player.js";
import { listenToKeys } from "./keys.js";
import { listPanels } from "./menu.js";
import { Tab } from "./tab.js";

const SEEN_MS = 350; // An answer that comes sooner than this was meant for the clips before.
const NOTICE_MS = 4000;
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => document.querySelectorAll(selector);

let setup;
let player;
let tab;
let form; // The kind of the question in view.
let asked = null; // Its pair or clip, as the server sent it.
let underWay = null; // The request that the page is waiting for.
let seeing;
let fading;

function notify(text, passing = false) {
  clearTimeout(fading);
  $("#notice").textContent = text;
  $("#notice").hidden = !text;
  if (passing) fading = setTimeout(() => notify(""), NOTICE_MS);
}

async function call(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(route, body && { ...post, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer. Start `lease label` again, then repeat this.");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

async function exchange(route, body, then) {
  try {
    const query = new URLSearchParams({ session: setup.session, camera: $("#camera").value, endings: "" });
    const reply = await call(`${route}?${query}`, body);
    notify("");
    then(reply);
    tab.save();
    await show(reply);
  } catch (error) {
    notify(error.message);
  }
}

// One request at a time, and the page moves on only when the server has stored the answer.
function request(route, body, then = () => {}) {
  if (underWay) return;
  clearTimeout(seeing);
  document.body.ariaBusy = true;
  underWay = exchange(route, body, then).then(() => {
    underWay = null;
    seeing = setTimeout(() => (document.body.ariaBusy = false), SEEN_MS);
  });
}

function answer(given) {
  if (!asked || document.body.ariaBusy === "true") return;
  const body = { [form.asks]: asked, [form.answers]: given, tab: tab.name };
  request("/api/answer", body, ({ own }) => {
    if (own) tab.answered.push(body);
    else notify("That already had an answer, which was kept.", true);
  });
}

async function undo() {
  while (underWay) await underWay; // The answer that is on its way is the one to take back.
  if (!tab.answered.length) return notify("This tab has given no answer to take back.", true);
  request("/api/undo", tab.answered.at(-1), ({ removed }) => {
    tab.answered.pop();
    const said = removed ? "Your answer was taken back." : "Nothing was taken back: that answer is no longer in the file.";
    notify(said, true);
  });
}

function press(button) {
  if (button.dataset.answer) answer(button.dataset.answer);
  else undo();
}

function showStatus({ labels, earlier, ties, skips, advice, evidence }) {
  const parts = [earlier && `${earlier} from the build`, ties && `${ties} tied`, `${skips} skipped`];
  $("#count").textContent = labels;
  $("#noun").textContent = labels === 1 ? "label" : "labels";
  $("#tally").textContent = parts.filter(Boolean).join(", ");
  $("#advice").textContent = advice;
  $("#accuracy").textContent = evidence;
}

async function show(reply) {
  asked = null; // Until the new clips are in view, there is nothing to answer.
  await player.show(reply.clips);
  form = reply.form ?? form;
  asked = reply[form.asks];
  for (const part of $$("[data-mode]")) part.hidden = part.dataset.mode !== form.mode;
  const outcome = reply.status?.outcome ?? "Everything in this data has been answered.";
  $("#outcome").textContent = outcome;
  $("#outcome").hidden = Boolean(asked || reply.problem);
  if (reply.problem) notify(reply.problem);
  if (reply.status) showStatus(reply.status);
}

function listCameras() {
  const options = setup.cameras.map((value) => make("option", { value, selected: value === setup.camera }, value));
  $("#camera").append(...options);
  $("#camera").hidden = options.length < 2;
  $("#camera").onchange = () => asked && request("/api/show", { [form.asks]: asked });
}

try {
  setup = await call("/api/setup");
  form = setup;
  tab = new Tab(setup.session);
  player = new Player($(".clips"), $(".playback"), setup);
  document.title = `Label ${setup.name}`;
  $("#name").textContent = setup.name;
  $("#note").textContent = setup.note;
  listCameras();
  listPanels(setup, $("#channels"), $("#hidden"), () => player.layOut());
  listenToKeys({ menu: $("details"), press, pause: () => player.toggle() });
  // A double click counts once.
  for (const button of $$(".answers button")) button.onclick = (event) => event.detail > 1 || press(button);
  request("/api/pair");
} catch (error) {
  notify(error.message);
}
