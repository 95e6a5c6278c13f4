// The bar for going through earlier answers. The suspected mistakes come first.
import { make } from "/player/elements.js";

const WORDS = {
  pairs: { first: "the first is better", second: "the second is better", tie: "a tie" },
  endings: { 0: "it failed", 1: "it reached its goal" },
};

function worded({ form, answer }) {
  return answer === "skip" ? "skipped" : (WORDS[form.mode]?.[answer] ?? `${answer} ★`);
}

function listed(given, index) {
  const mark = given.suspected ? "⚠ " : "";
  return `${mark}${index + 1}. ${worded(given)}: ${given.places.join(" against ")}`;
}

export class Review {
  answers = [];
  #index = 0;
  #bar = document.querySelector("#review");
  #menu = document.querySelector("#given");
  #said = document.querySelector("#said");

  // `goTo` is called with the place of the answer that the person wants to see.
  constructor(goTo) {
    this.#menu.onchange = () => {
      const wanted = this.#menu.selectedIndex;
      this.#menu.selectedIndex = this.#index; // It moves on only once those clips are in view.
      goTo(wanted);
    };
    document.querySelector("#previous").onclick = () => goTo(this.#index - 1);
    document.querySelector("#following").onclick = () => goTo(this.#index + 1);
  }

  // The answer in view, or undefined while new questions are asked.
  get current() {
    return this.#bar.hidden ? undefined : this.answers[this.#index];
  }

  get index() {
    return this.#index;
  }

  // Without an `index` it closes.
  show(index) {
    this.#bar.hidden = index === undefined;
    this.#index = index ?? 0;
    const given = this.current;
    for (const button of document.querySelectorAll("[data-answer]")) button.ariaCurrent = button.dataset.answer === given?.answer;
    document.querySelector("#reviewing").textContent = given ? "New questions" : "Review";
    if (!given) return;
    this.#menu.replaceChildren(...this.answers.map((each, place) => make("option", { selected: place === index }, listed(each, place))));
    const doubt = given.suspected ? " Your other answers contradict it." : "";
    this.#said.textContent = `Your answer, ${index + 1} of ${this.answers.length}: ${worded(given)}.${doubt}`;
    this.#said.className = given.suspected ? "suspected" : "";
    document.querySelector("#previous").disabled = index === 0;
    document.querySelector("#following").disabled = index === this.answers.length - 1;
  }
}
