// The labelling page. Whatever a user wrote reaches the page through textContent or value only.
import { make } from "/player/elements.js";
import { Player } from "/player/player.js";
import { listenToKeys } from "./keys.js";
import { listPanels } from "./menu.js";
import { Review } from "./review.js";
import { Tab } from "./tab.js";

const SEEN_MS = 350; // An answer that comes sooner than this was meant for the clips before.
const NOTICE_MS = 4000;
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => document.querySelectorAll(selector);

let setup;
let player;
let tab;
let review;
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

class NoReply extends Error {}

async function call(route, body) {
  const query = setup ? new URLSearchParams({ session: setup.session, camera: $("#camera").value, endings: "" }) : "";
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  const lost = () => {
    throw new NoReply("The server does not answer. Start `lease label` again, then repeat this.");
  };
  const response = await fetch(`${route}?${query}`, body && { ...post, body: JSON.stringify(body) }).catch(lost);
  const reply = await response.json().catch(lost);
  if (!response.ok) throw new Error(reply.error);
  notify("");
  return reply;
}

// One piece of work at a time, and the page moves on only when the server has stored the answer.
function inTurn(work) {
  if (underWay) return;
  clearTimeout(seeing);
  document.body.ariaBusy = true;
  underWay = work()
    .catch((error) => notify(error.message))
    .then(() => {
      tab.save();
      underWay = null;
      seeing = setTimeout(() => (document.body.ariaBusy = false), SEEN_MS);
    });
}

// An answer whose reply is lost may be in the file all the same, so Undo must know of it.
async function send(route, entry) {
  const known = JSON.stringify(tab.answered.at(-1)) === JSON.stringify(entry);
  if (!known) tab.answered.push(entry);
  tab.save();
  try {
    const reply = await call(route, entry.body);
    if (reply.own === false && !known) tab.answered.pop();
    return reply;
  } catch (error) {
    if (!(error instanceof NoReply) && !known) tab.answered.pop();
    throw error;
  }
}

async function answerNew(body) {
  const reply = await send("/api/answer", { body });
  if (!reply.own) notify("That already had an answer, which was kept.", true);
  await show(reply);
}

async function showEarlier(index) {
  const given = review.answers[index];
  if (given) await show(await call("/api/show", { [given.form.asks]: given.subject }), index);
  else await show(await call("/api/pair"));
}

async function answerAgain(body, given) {
  const earlier = review.current;
  const changes = given !== earlier.answer;
  if (changes) await send("/api/change", { body, before: { ...body, [form.answers]: earlier.answer } });
  earlier.answer = given;
  earlier.suspected &&= !changes;
  await showEarlier(review.index + 1);
  if (changes) notify("Your answer was changed.", true);
}

function answer(given) {
  if (!asked || document.body.ariaBusy === "true") return;
  const body = { [form.asks]: asked, [form.answers]: given, tab: tab.name };
  inTurn(() => (review.current ? answerAgain(body, given) : answerNew(body)));
}

async function takeBack({ body, before }) {
  const reply = await call(before ? "/api/change" : "/api/undo", before ?? body);
  tab.answered.pop();
  if (before) {
    const subject = JSON.stringify(reply[reply.form?.asks]);
    review.answers = (await call("/api/answers")).answers;
    await showEarlier(review.answers.findIndex((given) => JSON.stringify(given.subject) === subject));
  } else await show(reply);
  const said = before ? "Your earlier answer is back." : "Your answer was taken back.";
  notify(before || reply.removed ? said : "Nothing was taken back: that answer is not in the file.", true);
}

async function undo() {
  while (underWay) await underWay; // The answer that is on its way is the one to take back.
  if (tab.answered.length) inTurn(() => takeBack(tab.answered.at(-1)));
  else notify("This tab has given no answer to take back.", true);
}

async function toggleReview() {
  if (review.current) return show(await call("/api/pair"));
  notify("Looking for answers that your others contradict …");
  review.answers = (await call("/api/answers")).answers;
  if (review.answers.length) await showEarlier(0);
  else notify("There is no answer to review yet.", true);
}

function press(button) {
  if (button.dataset.answer) answer(button.dataset.answer);
  else if (button.id === "reviewing") inTurn(toggleReview);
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

// `index` is the place among the earlier answers, if the reply shows one of those.
async function show(reply, index) {
  asked = null; // Until the new clips are in view, there is nothing to answer.
  await player.show(reply.clips);
  form = reply.form ?? form;
  asked = reply[form.asks];
  for (const part of $$("[data-mode]")) part.hidden = part.dataset.mode !== form.mode;
  review.show(index);
  const [lead, ...commands] = (reply.status?.next ?? "").split("\n");
  $("#outcome p").textContent = `${reply.status?.outcome ?? "Everything in this data has been answered."} ${lead}`;
  $("#outcome pre").textContent = commands.join("\n");
  $("#outcome").hidden = Boolean(asked || reply.problem);
  document.body.classList.toggle("finished", !$("#outcome").hidden);
  if (reply.problem) notify(reply.problem);
  if (reply.status) showStatus(reply.status);
}

function listCameras() {
  const options = setup.cameras.map((value) => make("option", { value, selected: value === setup.camera }, value));
  $("#camera").append(...options);
  $("#camera").hidden = options.length < 2;
  const again = async () => show(await call("/api/show", { [form.asks]: asked }), review.current && review.index);
  $("#camera").onchange = () => asked && inTurn(again);
}

try {
  setup = await call("/api/setup");
  form = setup;
  tab = new Tab(setup.session);
  player = new Player($(".clips"), $(".playback"), setup);
  review = new Review((index) => inTurn(() => showEarlier(index)));
  $("#reviewing").hidden = !setup.review;
  document.title = `Label ${setup.name}`;
  $("#name").textContent = setup.name;
  $("#note").textContent = setup.note;
  listCameras();
  player.onChoice = listPanels(setup, $("#channels"), $("#hidden"), () => player.layOut());
  listenToKeys({ menu: $("#menu"), press, pause: () => player.toggle() });
  // A double click counts once.
  for (const button of $$(".answers button, #reviewing")) button.onclick = (event) => event.detail > 1 || press(button);
  inTurn(async () => show(await call("/api/pair")));
} catch (error) {
  notify(error.message);
}
