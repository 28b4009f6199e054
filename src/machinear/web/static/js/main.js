// The application shell: routing, navigation, signing in, and error reporting.

import { ApiError, buildUrl, getJson, sendJson } from "./api.js";
import { buildLink, createIcon, h, setChildren, showToast } from "./dom.js";
import { saveDrafts } from "./listen/annotations.js";
import showAlarmPage from "./pages/alarm.js";
import showAnalyzePage from "./pages/analyze.js";
import showBinPage from "./pages/bin.js";
import showDiagnosePage from "./pages/diagnose.js";
import showDiscoverPage from "./pages/discover.js";
import showInspectionPage from "./pages/inspect.js";
import showListenPage from "./pages/listen.js";
import { showModelPage, showModelsPage } from "./pages/models.js";
import showRecordingsPage from "./pages/recordings.js";
import showReferencePage from "./pages/reference.js";
import showSensorPage from "./pages/sensor.js";
import showTrainPage from "./pages/train.js";
import showWatchPage from "./pages/watch.js";
import { setStorageScope } from "./storage.js";
import { renderCallout, renderEmptyState, renderField, renderSubmitButton } from "./widgets.js";

// A page is a function of its element, its query, and {signal, workspace}. The signal aborts when the user leaves.
const SECTIONS = [
  {
    title: "Recordings",
    symbol: "wave",
    pages: { recordings: showRecordingsPage, listen: showListenPage, bin: showBinPage },
  },
  { title: "Analyze", symbol: "spectrum", pages: { analyze: showAnalyzePage } },
  { title: "Discover", symbol: "groups", pages: { discover: showDiscoverPage } },
  { title: "Models", symbol: "model", pages: { models: showModelsPage, model: showModelPage, train: showTrainPage } },
  { title: "Diagnose", symbol: "pulse", pages: { diagnose: showDiagnosePage, inspect: showInspectionPage } },
  { title: "Watch", symbol: "eye", pages: { watch: showWatchPage, sensor: showSensorPage, alarm: showAlarmPage } },
  { title: "API", symbol: "code", pages: { api: showReferencePage } },
];
let pageController = new AbortController();
let isSigningIn = false;

/** Ends the current page, and returns an empty element for the next. */
function resetPage() {
  pageController.abort();
  pageController = new AbortController();
  document.querySelector("dialog")?.close();
  const page = h(".page");
  setChildren(document.getElementById("main"), page);
  scrollTo(0, 0);
  return page;
}

function showNavigation(currentSection, workspace) {
  const renderTab = (section) => {
    const attributes = {
      href: buildLink(Object.keys(section.pages)[0]),
      "aria-current": section === currentSection ? "page" : null,
    };
    return h("a", attributes, createIcon(section.symbol), section.title);
  };
  const signOutText = workspace.user ? `Sign out ${workspace.user}` : "Sign out";
  const signOutButton = workspace.token && h("button.small", { onclick: signOut }, createIcon("leave"), signOutText);
  setChildren(document.getElementById("nav"), SECTIONS.map(renderTab));
  setChildren(document.getElementById("folder-name"), createIcon("folder"), h("span", workspace.name), signOutButton);
}

async function showCurrentPage() {
  const page = resetPage();
  const { signal } = pageController;
  isSigningIn = false;
  try {
    const workspace = await getJson("folder");
    if (signal.aborted) return;
    setStorageScope(workspace);
    saveDrafts();
    const [, requestedName, search] = location.hash.match(/^#\/(\w*)\??(.*)/) ?? [];
    const name = requestedName || (workspace.store ? "watch" : "recordings");
    const section = SECTIONS.find(({ pages }) => Object.hasOwn(pages, name));
    showNavigation(section, workspace);
    if (!section) throw new Error("There is no page at this address.");
    await section.pages[name](page, Object.fromEntries(new URLSearchParams(search)), { signal, workspace });
  } catch (error) {
    if (signal.aborted) return;
    const actions = h(
      ".row",
      h("button.primary", { onclick: showCurrentPage }, "Try again"),
      h("a.button", { href: "#/" }, "Go to the start"),
    );
    setChildren(resetPage(), renderEmptyState("alert", "This page cannot be shown", error.message, actions));
  }
}

function showSignInForm() {
  if (isSigningIn) return;
  isSigningIn = true;
  const token = h("input", { type: "password", required: "", autocomplete: "current-password" });
  const errors = h("div");
  const onsubmit = (event) => {
    event.preventDefault();
    sendJson("POST", buildUrl("session"), { token: token.value }).then(showCurrentPage, (error) =>
      setChildren(errors, renderCallout(error.message, "bad")),
    );
  };
  const form = h("form.sign-in", { onsubmit }, renderField("Token", token), errors, renderSubmitButton("Sign in"));
  for (const id of ["nav", "folder-name"]) setChildren(document.getElementById(id));
  setChildren(resetPage(), renderEmptyState("lock", "Sign in", "Whoever started this server has its token.", form));
  token.focus();
}

const signOut = () => sendJson("DELETE", buildUrl("session")).then(showSignInForm);

/** The second click of a double click could activate a control that has replaced the one that was clicked. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button:not(.deck .tool)")) return;
  event.preventDefault();
  event.stopPropagation();
}

function reportRejection(event) {
  const { reason } = event;
  if (reason.name !== "AbortError" && reason.status !== 401) showToast(reason.message, "bad");
  if (reason instanceof ApiError) event.preventDefault(); // An HTTP error is not a script error.
}

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("hashchange", showCurrentPage);
addEventListener("signed-out", showSignInForm);
addEventListener("unhandledrejection", reportRejection);
// By default the browser would navigate to a file that is dropped outside a target.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
// Unlike text, a canvas is not redrawn when its font arrives.
document.fonts.load("500 11px Inter").finally(showCurrentPage);
