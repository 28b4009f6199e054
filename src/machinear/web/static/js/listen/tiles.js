// A recording's spectrogram, fetched tile by tile on demand. A height runs from 0 to 1 along the frequency axis.

import { buildUrl, fetchResponse } from "../api.js";
import { computeContrast, renderLevels } from "../colours.js";
import { clamp } from "../format.js";

const MAX_CACHED_TILES = 160; // At most 40 MB of levels.
const MAX_CONCURRENT_REQUESTS = 3; // Leaves connections free for playback and saving.
const MAX_FALLBACK_LEVELS = 3; // A tile within this many levels can substitute for one that is loading.
const RETRY_DELAY_MS = 3000; // After a failed request.
const EMPTY_LEVEL_DB = 118; // A band this far below full scale holds no sound.
const LISTENING_LEVEL_DB = -18; // The loudest column is played at this level.
const MAX_GAIN_DB = 60; // More would only amplify quantisation noise.

export class Tiles {
  #cache = new Map();
  #loadingKeys = new Set();
  #overview = [];

  /** `info` describes the recording. `onChange` is called when there is more to draw. */
  constructor(info, signal, onChange = () => {}, channel = info.channel) {
    Object.assign(this, {
      info,
      signal,
      onChange,
      channel,
      bandCount: info.window / 2,
      isFlattened: true,
      isLogarithmic: false,
      error: null,
    });
  }

  /** Loads the whole recording in about `columnCount` columns, which also determines the contrast. */
  async loadOverview(columnCount) {
    const level = this.selectLevel(this.info.duration_s / columnCount);
    const length = Math.ceil(this.info.duration_s / this.#getTileDuration(level) - 1e-9);
    this.#overview = await Promise.all(Array.from({ length }, (_, index) => this.#fetchTile(level, index)));
    this.setStyle({});
    return this;
  }

  /** Sets `isFlattened` or `isLogarithmic`. */
  setStyle(style) {
    Object.assign(this, style);
    const levels = new Uint8Array(this.#overview.reduce((total, tile) => total + tile.levels.length, 0));
    for (const tile of this.#overview) levels.set(tile.levels, tile.index * this.info.columns * this.bandCount);
    if (levels.length) this.contrast = computeContrast(levels, this.bandCount, this.info.db_per_step, this.isFlattened);
    for (const tile of [...this.#overview, ...this.#cache.values()]) tile.images = {};
    this.onChange();
  }

  get listeningGainDb() {
    if (!this.#overview.length) return 0;
    let maxPower = 1e-12;
    for (const { levels } of this.#overview) {
      for (let offset = 0; offset < levels.length; offset += this.bandCount) {
        const column = levels.subarray(offset, offset + this.bandCount);
        const power = column.reduce((sum, level) => sum + 10 ** ((-level * this.info.db_per_step) / 10), 0);
        maxPower = Math.max(maxPower, power);
      }
    }
    return clamp(Math.round(LISTENING_LEVEL_DB - 10 * Math.log10(maxPower)), 0, MAX_GAIN_DB);
  }

  /** The fraction of the bands, from the lowest, that holds any sound. A codec often leaves the top empty. */
  get usedBandFraction() {
    let usedCount = 0;
    for (const { levels } of this.#overview) {
      levels.forEach((level, index) => {
        if (level * this.info.db_per_step < EMPTY_LEVEL_DB)
          usedCount = Math.max(usedCount, 1 + (index % this.bandCount));
      });
    }
    return usedCount / this.bandCount || 1;
  }

  selectLevel(secondsPerPixel) {
    return clamp(Math.round(Math.log2(secondsPerPixel * this.info.rate_hz)), Math.log2(this.info.window / 32), 36);
  }

  getFrequency(height) {
    return (this.info.rate_hz / 2) * (this.isLogarithmic ? this.bandCount ** (height - 1) : height);
  }

  getHeight(hz) {
    const fraction = hz / (this.info.rate_hz / 2);
    return this.isLogarithmic ? 1 + Math.log(fraction) / Math.log(this.bandCount) : fraction;
  }

  /**
   * Draws seconds [start, end] and heights [low, high] into `box`, and returns whether every tile was loaded.
   * Tiles of other levels substitute for missing ones. With no `level`, only the overview is drawn.
   */
  draw(context, box, { start, end, low = 0, high = 1 }, level) {
    if (!this.contrast) return false;
    const tiles =
      level == null ? [] : this.#listIndices(level, start, end).map((index) => this.#requestTile(level, index));
    const isComplete = tiles.every(Boolean);
    const similar = [...this.#cache.values()].filter(
      (tile) => Math.abs(tile.level - level) <= MAX_FALLBACK_LEVELS && tile.level !== level,
    );
    const fallbacks =
      isComplete && level != null ? [] : [...this.#overview, ...similar.sort((a, b) => b.level - a.level)];
    const getX = (seconds) => Math.round(box.x + ((seconds - start) / (end - start)) * box.width);
    const pixelRows = 2 ** Math.ceil(Math.log2((Math.max(1, box.height) * devicePixelRatio) / (high - low)));
    const rowCount = Math.min(this.isLogarithmic ? 1024 : this.bandCount, pixelRows);
    context.imageSmoothingQuality = "high";
    for (const tile of [...fallbacks, ...tiles.filter(Boolean)]) {
      const tileStartS = tile.index * this.#getTileDuration(tile.level);
      const columnS = 2 ** tile.level / this.info.rate_hz;
      const firstS = Math.max(start, tileStartS);
      const lastS = Math.min(end, tileStartS + (tile.levels.length / this.bandCount) * columnS);
      if (lastS <= firstS) continue;
      tile.images[rowCount] ??= renderLevels(tile.levels, this.bandCount, this.contrast, rowCount, (height) =>
        this.#getBand(height),
      );
      const sourceRectangle = [
        (firstS - tileStartS) / columnS,
        (1 - high) * rowCount,
        (lastS - firstS) / columnS,
        (high - low) * rowCount,
      ];
      context.drawImage(
        tile.images[rowCount],
        ...sourceRectangle,
        getX(firstS),
        box.y,
        getX(lastS) - getX(firstS),
        box.height,
      );
    }
    return isComplete;
  }

  #getBand(height) {
    return (this.getFrequency(height) / this.getFrequency(1)) * this.bandCount - (this.isLogarithmic ? 0.5 : 0);
  }

  #getTileDuration(level) {
    return (this.info.columns * 2 ** level) / this.info.rate_hz;
  }

  #listIndices(level, start, end) {
    const [first, last] = [start, end - 1e-9].map((seconds) => Math.floor(seconds / this.#getTileDuration(level)));
    return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
  }

  /** Returns a tile from the least-recently-used cache, or else starts to load it. */
  #requestTile(level, index) {
    const key = `${level}/${index}`;
    const tile = this.#cache.get(key);
    if (tile) {
      this.#cache.delete(key);
      this.#cache.set(key, tile);
    } else if (!this.#loadingKeys.has(key) && this.#loadingKeys.size < MAX_CONCURRENT_REQUESTS) {
      this.#loadTile(key, level, index);
    }
    return tile;
  }

  async #loadTile(key, level, index) {
    this.#loadingKeys.add(key);
    try {
      this.#cache.set(key, await this.#fetchTile(level, index));
      if (this.#cache.size > MAX_CACHED_TILES) this.#cache.delete(this.#cache.keys().next().value);
      this.error = null;
    } catch (error) {
      if (this.signal.aborted) return;
      this.error = error.message;
      this.onChange();
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
    this.#loadingKeys.delete(key);
    this.onChange();
  }

  async #fetchTile(level, index) {
    const { path, id, stamp } = this.info;
    const url = buildUrl("tiles", path, { level, index, channel: this.channel, version: stamp, id });
    const response = await fetchResponse(url, { signal: this.signal });
    return { level, index, images: {}, levels: new Uint8Array(await response.arrayBuffer()) };
  }
}
