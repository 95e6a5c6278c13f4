// Every player is drawn at once, so that all are there in print. Those out of view rest.
import { make } from "./elements.js";
import { Player } from "./player.js";

const setup = JSON.parse(document.querySelector("#setup").textContent);
const players = new Map();

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) players.get(target).visible = isIntersecting;
});

for (const element of document.querySelectorAll(".player")) {
  const stage = make("div", { className: "clips" });
  const bar = make("div", { className: "playback" });
  const player = new Player(stage, bar, setup);
  element.append(stage, bar);
  players.set(element, player);
  watcher.observe(element);
  player.show(JSON.parse(element.querySelector("script").textContent));
}
