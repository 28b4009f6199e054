// DOM construction. Strings become text nodes or attribute values, never markup.

const DOM_PROPERTIES = new Set(["value", "checked", "selected", "disabled", "hidden"]);
const TOAST_DURATION_MS = 4000; // Long enough to read one line.
const WARNING_DURATION_MS = 12000; // Warnings are longer, and matter more.

/** Creates an element, as in h("button.primary", {onclick}, "Save"). The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  if (tag === "button") element.type = "button"; // The default type would submit an enclosing form.
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  setChildren(element, ...children);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((entry) => element.style.setProperty(...entry));
    else if (name === "class") element.classList.add(...value.split(" ").filter(Boolean));
    else if (DOM_PROPERTIES.has(name)) element[name] = value;
    else element.setAttribute(name, value);
  }
  return element;
}

/** Replaces the children of `element`, and returns it. Arrays are flattened, and falsy values but 0 are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Returns a function that renders data into `element` only if the data has changed, so that polling disturbs no click. */
export function createRenderer(element, render) {
  let renderedJson;
  return (data) => {
    const json = JSON.stringify(data);
    if (json === renderedJson) return;
    renderedJson = json;
    setChildren(element, render(data));
  };
}

const ICON_PATHS = {
  wave: "M3 11v2M7.5 7v10M12 3.5v17M16.5 8.5v7M21 11v2",
  groups:
    "M4 7a3 3 0 1 0 6 0 3 3 0 0 0-6 0M14 9a3.5 3.5 0 1 0 7 0 3.5 3.5 0 0 0-7 0M6 17a3.5 3.5 0 1 0 7 0 3.5 3.5 0 0 0-7 0",
  model: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  pulse: "M2.5 12H7l2.5-7 5 14 2.5-7h4.5",
  eye: "M2 12s3.5-7 10-7 10 7 10 7-3.5 7-10 7S2 12 2 12zM9 12a3 3 0 1 0 6 0 3 3 0 0 0-6 0",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  upload: "M12 16V4M7 9l5-5 5 5M4 16v4h16v-4",
  download: "M12 4v12M7 11l5 5 5-5M4 16v4h16v-4",
  folder: "M3 6h6l2 2.5h10V19H3z",
  play: "M7 4.5v15L19.5 12z",
  pause: "M7 5h3v14H7zM14 5h3v14h-3z",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  fit: "M3 5v14M21 5v14M7 12h10M10 9l-3 3 3 3M14 9l3 3-3 3",
  undo: "M9 5L4 10l5 5M4 10h10.5a5 5 0 0 1 0 10H11",
  redo: "M15 5l5 5-5 5M20 10H9.5a5 5 0 0 0 0 10H13",
  check: "M4.5 12.5l5 5 10-11",
  cross: "M6 6l12 12M18 6L6 18",
  bell: "M6 16v-5a6 6 0 0 1 12 0v5l2 2H4zM10 21h4",
  clock: "M3 12a9 9 0 1 0 18 0 9 9 0 0 0-18 0M12 7v5l3 2",
  alert: "M12 3.5L22 20H2zM12 10v4M12 17v.1",
  next: "M9 6l6 6-6 6",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
  pencil: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  bin: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  dots: "M4 12a1 1 0 1 0 2 0 1 1 0 0 0-2 0M11 12a1 1 0 1 0 2 0 1 1 0 0 0-2 0M18 12a1 1 0 1 0 2 0 1 1 0 0 0-2 0",
  question: "M8.5 9a3.5 3.5 0 1 1 5.5 2.9c-1.2.8-2 1.4-2 3.1M12 19v.1",
  lock: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 8 0v4",
  spectrum: "M3 20h18M6 20V5M11 20V10M16 20v-6M20 20v-3",
  repeat: "M4 12a8 8 0 0 1 14-5.3L20 9M20 4v5h-5M20 12a8 8 0 0 1-14 5.3L4 15M4 20v-5h5",
  gauge: "M4.5 19a9.5 9.5 0 1 1 15 0M12 14l4-5",
};

export function createIcon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", `icon-${name}`);
  path.setAttribute("d", ICON_PATHS[name]);
  svg.append(path);
  return svg;
}

/** Returns the URL fragment of one of the app's pages. */
export function buildLink(page, query = {}) {
  const search = String(new URLSearchParams(query));
  return `#/${page}${search && "?"}${search}`;
}

export function showToast(message, tone = "") {
  const toast = h("p.toast", { class: tone, onclick: () => toast.remove() }, message);
  document.getElementById("toasts").append(toast);
  setTimeout(() => toast.remove(), tone === "bad" || tone === "warn" ? WARNING_DURATION_MS : TOAST_DURATION_MS);
}

export function openDialog(title, ...content) {
  const closeButton = h("button.plain", { "aria-label": "Close", onclick: () => dialog.close() }, createIcon("cross"));
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("header", h("h2", title), closeButton),
    content,
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Calls `onResize` when `element` gets its size and whenever that changes, until `signal` aborts. */
export function observeSize(element, signal, onResize) {
  const observer = new ResizeObserver(() => element.clientWidth && onResize());
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Clears `canvas`, sizes it for the screen's pixel ratio, and returns a context in CSS pixels. */
export function prepareCanvas(canvas) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  context.font = "500 11px Inter, system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}
