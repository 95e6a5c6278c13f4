// The Channels menu, and the line that says which channels are not shown.
import { make } from "/player/elements.js";
import { panelName } from "/player/plots.js";

const NAMED = 3;

function describeHidden({ panels, channels }) {
  const shown = new Set(panels.filter((panel) => panel.shown).flatMap((panel) => panel.columns));
  const names = channels.filter((_, column) => !shown.has(column)).map(({ key }) => key);
  if (names.length > NAMED) return `${names.length} not shown: ${names.slice(0, NAMED).join(", ")}, …`;
  return names.length ? `Not shown: ${names.join(", ")}` : "";
}

// Returns the function to call when a plot has been opened or closed elsewhere on the page.
export function listPanels(setup, menu, hidden, onChange) {
  // Choices made on the page last for as long as the command line's stay the same.
  const memory = JSON.stringify([setup.name, setup.channels, setup.panels]);
  setup.panels = JSON.parse(localStorage.getItem(memory)) ?? setup.panels;
  hidden.textContent = describeHidden(setup);
  const remember = () => {
    boxes.forEach((box, index) => (box.checked = setup.panels[index].shown));
    localStorage.setItem(memory, JSON.stringify(setup.panels));
    hidden.textContent = describeHidden(setup);
  };
  const boxes = setup.panels.map((panel) => {
    const name = panelName(panel, setup.channels);
    const box = make("input", { type: "checkbox", checked: panel.shown, ariaLabel: `Plot ${name}` });
    const title = make("input", { type: "text", value: panel.title, placeholder: name, title: name });
    const oninput = () => {
      panel.shown = box.checked;
      panel.title = title.value;
      remember();
      onChange();
    };
    menu.append(make("div", { oninput }, box, title));
    return box;
  });
  return remember;
}
