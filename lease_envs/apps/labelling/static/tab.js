// This tab's name and its answers. They outlast a reload, and undo takes back nothing else.

export class Tab {
  name = String(Math.random());
  answered = []; // Each has the `body` that was sent and, if it changed an answer, the one `before`.
  #session;

  constructor(session) {
    this.#session = session;
    // A duplicated tab gets a copy of the storage, in which the original is still open.
    const stored = JSON.parse(sessionStorage.getItem(session));
    if (stored && !stored.open) {
      this.name = stored.name;
      this.answered = stored.answered;
    }
    addEventListener("pagehide", () => this.save(false));
    addEventListener("pageshow", () => this.save());
    this.save();
  }

  save(open = true) {
    sessionStorage.setItem(this.#session, JSON.stringify({ name: this.name, answered: this.answered, open }));
  }
}
