// The viewer's toolbar and keyboard shortcuts.
// A key binding is {keys, labels, description, run, once}: the values of KeyboardEvent.key, how they are shown, what
// they do, the handler, and whether to ignore auto-repeat.

import { createIcon, createRenderer, h, openDialog, showToast } from "../dom.js";
import { formatClock, parseClock } from "../format.js";
import { renderSelect } from "../widgets.js";

const SPEEDS = [
  [1, "1×"],
  [0.5, "½×"],
  [0.25, "¼×"],
  [2, "2×"],
];
const SAMPLING_NOTICE = "This far out the picture samples the sound. Zoom in to see all of it.";
const ACTIVATABLE = "a, button, summary";

export const renderTool = (symbol, name, key, onclick) =>
  h("button.tool", { "aria-label": name, title: `${name} (${key})`, onclick }, createIcon(symbol));

const renderKeys = (labels) => labels.map((label) => h("kbd", label));

export const renderKeyHint = (labels, description) => h("span.key-hint", renderKeys(labels), description);

/** Returns the viewer with its controls. `tools` are added to the toolbar, and `legend` goes below the spectrogram. */
export function createDeck(viewer, { tools, legend } = {}) {
  const { info, player } = viewer;
  const playButton = h("button.round.primary", {
    title: "Play or pause (Space)",
    onclick: () => viewer.togglePlayback(),
  });
  const position = h("input.time", {
    "aria-label": "Position; type a time to go there",
    title: "Type a time to go there",
  });
  position.onfocus = () => position.select();
  position.onchange = () => {
    const seconds = parseClock(position.value);
    if (seconds <= info.duration_s) {
      player.seek(seconds);
      viewer.centreOn(seconds);
    } else {
      showToast(`Give a time from 0:00 to ${formatClock(info.duration_s)}.`, "warn");
    }
    position.blur();
    viewer.draw();
  };
  const speed = renderSelect(SPEEDS, {
    "aria-label": "Speed",
    title: "Slower is also lower, which makes ultrasound audible",
  });
  speed.onchange = () => {
    player.speed = Number(speed.value);
    speed.blur();
    if (player.isPlaying) viewer.play(player.position);
  };
  const channelChoices = Array.from({ length: info.channels }, (_, index) => [
    index + 1,
    info.channel_names[index] ?? `Channel ${index + 1}`,
  ]);
  const channel = renderSelect(channelChoices, {
    "aria-label": "Channel",
    value: viewer.tiles.channel,
    hidden: info.channels === 1,
  });
  channel.onchange = () => {
    viewer.setChannel(Number(channel.value));
    channel.blur();
  };
  const renderStyleToggle = (property, text, title) => {
    const button = h("button.tool.word", { title, "aria-pressed": String(viewer.tiles[property]) }, text);
    button.onclick = () => {
      viewer.setStyle({ [property]: !viewer.tiles[property] });
      button.setAttribute("aria-pressed", viewer.tiles[property]);
    };
    return button;
  };
  const status = h("span.status");
  const showPlayIcon = createRenderer(playButton, createIcon);
  viewer.addEventListener("draw", () => {
    if (document.activeElement !== position) position.value = formatClock(player.position, 2);
    showPlayIcon(player.isPlaying ? "pause" : "play");
    playButton.setAttribute("aria-label", player.isPlaying ? "Pause" : "Play");
    status.textContent = viewer.tiles.error ?? (viewer.readout || (viewer.isSampled ? SAMPLING_NOTICE : ""));
    status.classList.toggle("bad", Boolean(viewer.tiles.error));
  });
  const viewTools = [
    renderTool("minus", "Zoom out", "−", () => viewer.zoom(2)),
    renderTool("plus", "Zoom in", "+", () => viewer.zoom(0.5)),
    renderTool("fit", "Show everything", "0", () => viewer.setRange(0, Infinity)),
    renderStyleToggle("isFlattened", "Even", "Even out the background, so that faint sounds show at every pitch"),
    renderStyleToggle("isLogarithmic", "Log", "Give low frequencies more room"),
  ];
  const transport = [playButton, position, h("span.total", `/ ${formatClock(info.duration_s)}`), speed, channel];
  const toolbar = h(".toolbar", h(".group", transport), h(".group", tools, viewTools));
  return h("section.deck", toolbar, viewer.canvas, viewer.overview, h(".legend", h(".group", legend), status));
}

export function listViewerKeys(viewer) {
  const zoomView = (key) => viewer.zoom(key === "-" ? 2 : 0.5);
  const panView = (key) => viewer.setRange(viewer.start + (key === "arrowleft" ? -0.5 : 0.5) * viewer.duration);
  return [
    { keys: [" "], labels: ["Space"], description: "Play or pause", run: () => viewer.togglePlayback() },
    { keys: ["+", "=", "-"], labels: ["+", "−"], description: "Zoom in, out (or scroll)", run: zoomView },
    { keys: ["0"], labels: ["0"], description: "Show everything", run: () => viewer.setRange(0, Infinity) },
    {
      keys: ["arrowleft", "arrowright"],
      labels: ["←", "→"],
      description: "Move in time (or drag the ruler)",
      run: panView,
    },
  ];
}

export function openKeyHelp(bindings) {
  const items = bindings.map(({ labels, description }) =>
    h("li", h("span", description), h("span", renderKeys(labels))),
  );
  const hint = h("p.muted", "Scroll on the frequency axis to zoom into a band, and double-click it to go back.");
  openDialog("Keyboard shortcuts", h("ul.keys", items), hint);
}

export function bindKeys(bindings, signal) {
  let clickedControl = null;
  const handleKey = (event) => {
    if (event.altKey || event.target.closest("input, select, textarea, dialog")) return;
    // Enter and Space activate a control that was focused by keyboard, but not one that was clicked.
    if (["Enter", " "].includes(event.key) && event.target.closest(ACTIVATABLE) && event.target !== clickedControl)
      return;
    const key = `${event.ctrlKey || event.metaKey ? "ctrl+" : ""}${event.key.toLowerCase()}`;
    const binding =
      key === "?" ? { run: () => openKeyHelp(bindings) } : bindings.find(({ keys }) => keys.includes(key));
    if (!binding) return;
    event.preventDefault();
    if (!(binding.once && event.repeat)) binding.run(key, event);
  };
  addEventListener("pointerdown", (event) => (clickedControl = event.target.closest(ACTIVATABLE)), { signal });
  addEventListener("keydown", handleKey, { signal });
}
