// Whatever a user wrote reaches the page as a text node only.

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function makeSvg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A long clip comes with fewer samples than steps, spread evenly from its first to its last.
export function atStep(samples, step, clip) {
  return samples[Math.round((step * (samples.length - 1)) / Math.max(clip.length - 1, 1))];
}
