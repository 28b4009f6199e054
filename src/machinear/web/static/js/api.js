// The HTTP client.

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const NO_RESPONSE_MESSAGE = "The server does not answer. Is machinear still running?";
const TIMEOUT_MS = 60000; // A stalled connection never fails by itself.
const LIVE_TIMEOUT_MS = 4000; // Older live data is stale.
const JOB_POLL_INTERVAL_MS = 300; // Keeps a progress bar moving.
const HIDDEN_POLL_FACTOR = 5; // A hidden page polls this many times less often.
const pollErrors = new Map();

/** Returns the URL of an API route, as in buildUrl("tiles", "line 1/a.wav", {level: 3}). */
export function buildUrl(...parts) {
  const query = parts.at(-1)?.constructor === Object ? parts.pop() : {};
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null)));
  return `api/${parts.join("/").split("/").map(encodeURIComponent).join("/")}${search && "?"}${search}`;
}

const createHttpError = (status, body) =>
  new ApiError(status, body?.detail ?? `The server failed (${status}). Its log has more.`);

/** Like `fetch`, but a timeout, a network failure or an error status throws an ApiError. */
export async function fetchResponse(url, { signal, timeoutMs = TIMEOUT_MS, ...options } = {}) {
  const signals = [AbortSignal.timeout(timeoutMs), signal].filter(Boolean);
  const response = await fetch(url, { ...options, signal: AbortSignal.any(signals) }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError(0, NO_RESPONSE_MESSAGE);
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  throw createHttpError(response.status, await response.json().catch(() => null));
}

async function fetchJson(url, options) {
  const response = await fetchResponse(url, options);
  if (response.status === 204) return null;
  return response.json().catch(() => Promise.reject(new ApiError(0, NO_RESPONSE_MESSAGE)));
}

export const getJson = (...parts) => fetchJson(buildUrl(...parts));

/** Like `getJson`, with a short timeout and no cache. */
export const getLiveJson = (...parts) =>
  fetchJson(buildUrl(...parts), { timeoutMs: LIVE_TIMEOUT_MS, cache: "no-store" });

export const sendJson = (method, url, body) =>
  fetchJson(url, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export const sendFile = (method, url, file) => fetchJson(url, { method, body: file });

/** Adds `file` as the recording `path`. It uses XMLHttpRequest, because fetch does not report an upload's progress. */
export function uploadRecording(file, path, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const confirmUnload = (event) => event.preventDefault();
    request.open("POST", buildUrl("recordings", path));
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () =>
      request.status === 201 ? resolve(request.response) : reject(createHttpError(request.status, request.response));
    request.onerror = () =>
      reject(new ApiError(0, `${file.name} was not sent. The connection broke, or it is not a file.`));
    request.onloadend = () => removeEventListener("beforeunload", confirmUnload);
    addEventListener("beforeunload", confirmUnload);
    request.send(file);
  });
}

/** Sets or clears the error of one polling task. The banner is shown while any task has an error. */
function setPollError(task, message) {
  if (message) pollErrors.set(task, message);
  else pollErrors.delete(task);
  const [firstMessage] = pollErrors.values();
  const banner = document.getElementById("offline");
  banner.hidden = !firstMessage;
  banner.textContent = firstMessage ? `${firstMessage} What you see may be out of date.` : "";
}

/** Waits for `intervalMs`, or longer while the page is hidden. A change of visibility ends the wait. */
function waitForNextPoll(intervalMs) {
  const listener = new AbortController();
  return new Promise((resolve) => {
    setTimeout(resolve, document.hidden ? HIDDEN_POLL_FACTOR * intervalMs : intervalMs);
    document.addEventListener("visibilitychange", resolve, { signal: listener.signal });
  }).finally(() => listener.abort());
}

/** Runs `task` every `intervalMs` until it returns true or `signal` aborts. A failure shows a banner and calls `onError`. */
export async function poll(task, intervalMs, signal, onError = () => {}) {
  signal.addEventListener("abort", () => setPollError(task, null));
  try {
    while (!signal.aborted) {
      try {
        if ((await task()) === true) return;
        setPollError(task, null);
      } catch (error) {
        if (!(error instanceof ApiError) || error.status === 404) throw error;
        if (signal.aborted) return;
        setPollError(task, error.message);
        onError();
      }
      await waitForNextPoll(intervalMs);
    }
  } finally {
    setPollError(task, null);
  }
}

export const isUnfinished = (job) => job.state === "waiting" || job.state === "running";

/** Calls `onStatus` with each status of a job until it ends. */
export function followJob(id, signal, onStatus) {
  const checkJob = async () => {
    const job = await getJson("jobs", id).catch((error) => {
      if (error.status !== 404) throw error;
      return { id, state: "failed", error: error.message, notes: [], result: {} };
    });
    if (!signal.aborted) await onStatus(job);
    return !isUnfinished(job);
  };
  return poll(checkJob, JOB_POLL_INTERVAL_MS, signal);
}
