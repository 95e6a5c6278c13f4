// The keyboard. A key presses the visible button that names it.

const USES_SPACE = "button, summary, select, [type=checkbox]";
const USES_ARROWS = "select, [type=range]";

function buttonFor(key) {
  const buttons = [...document.querySelectorAll(".answers:not([hidden]) button, #reviewing:not([hidden])")];
  return buttons.find((button) => button.dataset.keys.split(" ").includes(key.toLowerCase()));
}

function isUsedBy(target, key) {
  if (key === " ") return target.matches(USES_SPACE);
  return key.startsWith("Arrow") && target.matches(USES_ARROWS);
}

// Nothing is answered while `menu` is open, since it covers the clips.
export function listenToKeys({ menu, press, pause }) {
  // The arrows answer, unless Tab has led to a slider or a menu, which then needs them itself.
  let tabbed = false;
  addEventListener("pointerdown", ({ target }) => {
    tabbed = false;
    if (!menu.contains(target)) menu.open = false;
  });
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    tabbed ||= key === "Tab";
    if (key === "Escape" || (key === "Enter" && target.type === "text")) {
      menu.open = false;
      target.blur();
    }
    if (event.ctrlKey || event.metaKey || event.altKey || menu.open) return;
    if (key === "Enter" && event.repeat) return event.preventDefault();
    const button = buttonFor(key);
    if (!(button || key === " ") || (tabbed && isUsedBy(target, key))) return;
    event.preventDefault();
    if (!tabbed) target.blur?.(); // Some browsers would press it when the key comes up.
    if (event.repeat) return;
    if (button) press(button);
    else pause();
  });
}
