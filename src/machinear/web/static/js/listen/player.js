// Gapless playback of a recording of any length, from short excerpts.
// The position comes from the audio clock, so the cursor cannot drift from the sound.

import { buildUrl, fetchResponse } from "../api.js";
import { clamp } from "../format.js";

const FIRST_EXCERPT_S = 2; // Short, so that playback starts at once.
const EXCERPT_S = 8; // Keeps requests infrequent.
const PREFETCH_S = 4; // The next excerpt is requested this long before it is due.
const START_DELAY_S = 0.02; // Lets the audio thread schedule an excerpt on an exact sample.
const CLOCK_POLL_MS = 40; // Playback is seen to end within a frame or two.

export class Player {
  #context;
  #playback = null;
  #pausedAtS = 0;

  constructor(info, signal, onChange) {
    Object.assign(this, { info, onChange, speed: 1 });
    signal.addEventListener("abort", () => {
      this.pause();
      this.#context?.close();
    });
  }

  get isPlaying() {
    return this.#playback !== null;
  }

  /** The position in the recording, in seconds. */
  get position() {
    if (!this.#playback) return this.#pausedAtS;
    const clockS = this.#context.currentTime - (this.#context.outputLatency ?? 0);
    const excerpt = this.#playback.excerpts.findLast(({ scheduledAtS }) => scheduledAtS <= clockS);
    if (!excerpt) return this.#pausedAtS;
    return Math.min(excerpt.end, excerpt.start + (clockS - excerpt.scheduledAtS) * this.#playback.speed);
  }

  seek(seconds) {
    this.pause();
    this.#pausedAtS = seconds;
    this.onChange();
  }

  pause() {
    if (!this.#playback) return;
    this.#pausedAtS = this.position;
    for (const { source } of this.#playback.excerpts) source.stop();
    this.#playback = null;
    this.onChange();
  }

  /** Plays seconds [startS, endS). `options` are the excerpts' `channel` and `gain_db`. */
  async play(startS, endS, options) {
    const { path, id, rate_hz: recordingRateHz } = this.info;
    this.seek(startS);
    // At any other rate than the excerpts', the browser would resample each one, and the joins would click.
    this.#context ??= new AudioContext({ sampleRate: clamp(recordingRateHz, 8000, 96000) });
    const { sampleRate } = this.#context;
    const playback = { excerpts: [], speed: this.speed };
    this.#playback = playback;
    this.onChange();
    try {
      await this.#context.resume();
      let start = startS;
      let scheduledAtS = 0;
      while (this.#playback === playback && (endS - start) * recordingRateHz > 2) {
        const end = Math.min(endS, start + (start === startS ? FIRST_EXCERPT_S : EXCERPT_S));
        const response = await fetchResponse(buildUrl("sound", path, { start, end, ...options, id }));
        const buffer = await this.#context.decodeAudioData(await response.arrayBuffer());
        if (this.#playback !== playback) return;
        scheduledAtS = Math.max(
          scheduledAtS,
          Math.ceil((this.#context.currentTime + START_DELAY_S) * sampleRate) / sampleRate,
        );
        const source = new AudioBufferSourceNode(this.#context, { buffer, playbackRate: playback.speed });
        source.connect(this.#context.destination);
        source.start(scheduledAtS);
        playback.excerpts = [...playback.excerpts.slice(-3), { source, scheduledAtS, start, end }];
        scheduledAtS += buffer.duration / playback.speed;
        if (buffer.duration < end - start - 0.01) break; // A compressed file can be shorter than its header states.
        start = end;
        await this.#waitForClock(playback, scheduledAtS - PREFETCH_S);
      }
      await this.#waitForClock(playback, scheduledAtS + (this.#context.outputLatency ?? 0));
    } finally {
      if (this.#playback === playback) this.pause();
    }
  }

  async #waitForClock(playback, clockS) {
    while (this.#playback === playback && this.#context.currentTime < clockS) {
      await new Promise((resolve) => setTimeout(resolve, CLOCK_POLL_MS));
    }
  }
}
