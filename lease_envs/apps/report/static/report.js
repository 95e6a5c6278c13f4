// Follows player.js in one script. A player starts when it is first seen, and rests out of view.

const setup = JSON.parse(document.querySelector("#setup").textContent);
const players = new Map();

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && !players.has(target)) {
      const [stage, bar] = [make("div", { className: "clips" }), make("div", { className: "playback" })];
      target.append(stage, bar);
      players.set(target, new Player(stage, bar, setup));
      players.get(target).show(JSON.parse(target.querySelector("script").textContent));
    }
    if (players.has(target)) players.get(target).visible = isIntersecting;
  }
}, { rootMargin: "600px" });

for (const element of document.querySelectorAll(".player")) watcher.observe(element);
