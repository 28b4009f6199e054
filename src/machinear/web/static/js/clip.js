// A player for a short clip, with its waveform. Only one plays at a time.

import WaveSurfer from "../vendor/wavesurfer/wavesurfer.esm.js";
import { buildUrl } from "./api.js";
import { BLUE } from "./colours.js";
import { createIcon, h, setChildren } from "./dom.js";

const MAX_CLIP_S = 10; // A page may load dozens of clips.
const WAVEFORM_STYLE = {
  waveColor: "#a9b6c8",
  progressColor: BLUE,
  cursorWidth: 0,
  barWidth: 2,
  barGap: 1,
  barRadius: 2,
};
let activePlayer;

export const buildExcerptUrl = ({ path, id, channel, start, end }) =>
  buildUrl("sound", path, { start, end: Math.min(end, start + MAX_CLIP_S), channel, id });

/** Returns the player's element. It loads `url` when it nears the viewport. `mark` is [seconds, text] for a marker. */
export function createClipPlayer(url, signal, { caption, height = 34, mark } = {}) {
  const waveform = h(".wave", { style: { height: `${height}px` } });
  const button = h("button.round", { disabled: true });
  const element = h(".clip", button, h("div", waveform, caption && h("small", caption)));
  const observer = new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && loadClip(), {
    rootMargin: "800px",
  });

  function updateButton(isPlaying) {
    setChildren(button, createIcon(isPlaying ? "pause" : "play"));
    button.setAttribute("aria-label", isPlaying ? "Pause" : "Play");
  }

  function loadClip() {
    observer.disconnect();
    const cspNonce = document.getElementById("styles").nonce;
    const player = WaveSurfer.create({
      container: waveform,
      height,
      normalize: true,
      sampleRate: 48000,
      cspNonce,
      ...WAVEFORM_STYLE,
    });
    player.on("ready", (durationS) => {
      const [markS, markText] = mark ?? [];
      button.disabled = false;
      if (markS >= 0 && markS < durationS)
        waveform.append(h("span.mark", { style: { left: `${(100 * markS) / durationS}%` } }, markText));
    });
    player.on("play", () => {
      if (activePlayer !== player) activePlayer?.pause();
      activePlayer = player;
      updateButton(true);
    });
    player.on("pause", () => updateButton(false));
    player.load(url).catch(() => signal.aborted || setChildren(waveform, h("small", "This sound cannot be loaded.")));
    button.onclick = () => player.playPause();
    signal.addEventListener("abort", () => {
      if (activePlayer === player) activePlayer = null;
      player.destroy();
    });
  }

  updateButton(false);
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
  return element;
}
