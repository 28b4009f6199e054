// Training a model of any kind, from directories or from a table.

import { buildUrl, followJob, getJson, sendFile, sendJson } from "../api.js";
import { buildLink, createIcon, h, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import {
  createChannelField,
  createCheckboxList,
  createFileChooser,
  createJobPanel,
  listDataDirectories,
  listDirectoryChoices,
  renderCallout,
  renderCard,
  renderCrumb,
  renderField,
  renderHeading,
  renderNoRecordings,
  renderSelect,
  renderSubmitButton,
} from "../widgets.js";
import { MODEL_KINDS } from "./models.js";

const NO_CLASS = "/"; // No class can have this name.
const FALSE_ALARM_RATES = [0.01, 0.001, 0.05];
const KINDS_WITH_TARGET = ["classifier", "detector", "regressor"];

// A source is the part of the form that selects data: {element, getRequest}.
const DIRECTORY_SOURCES = {
  segmenter: createEventSource,
  classifier: createClassSource,
  detector: createHealthSource,
  cycle: createHealthSource,
};

export default async function showTrainPage(page, { job: jobId }, { signal }) {
  const heading = renderHeading("Train a model", { above: renderCrumb("Models", buildLink("models")) });
  const jobPanel = createJobPanel();
  const followTraining = (id) =>
    followJob(id, signal, (job) => {
      jobPanel.show(job);
      if (job.state === "done") location.replace(buildLink("model", { name: job.result.model }));
    });
  page.classList.add("narrow");
  if (jobId) {
    setChildren(page, heading, renderCard(null, jobPanel.element));
    return followTraining(jobId);
  }

  const [recordings, recipes, models] = await Promise.all([
    getJson("recordings"),
    getJson("recipes"),
    getJson("models"),
  ]);
  if (!recordings.length)
    return setChildren(page, heading, renderNoRecordings("model", "There is nothing to learn from yet"));
  const sourceType = renderSelect(
    [
      ["directories", "Folders of recordings"],
      ["table", "A table"],
    ],
    { "aria-label": "Learn from", onchange: updateSource },
  );
  const sourceContainer = h("div");
  const recipe = h("select");
  const name = h("input", {
    required: "",
    maxlength: 100,
    placeholder: "such as press-3",
    oninput: updateSubmitButton,
  });
  const submitButton = renderSubmitButton("Train and test");
  const maxHz = h("input", { type: "number", min: 10, step: "any", placeholder: "From the data" });
  const channel = createChannelField();
  const falseAlarms = renderSelect(FALSE_ALARM_RATES.map((rate) => [rate, `${100 * rate}% of normal sound`]));
  const isNameTaken = () => models.some((model) => model.name === name.value.trim());
  let kind;
  let source;

  function updateSubmitButton() {
    submitButton.textContent = isNameTaken() ? `Train and replace ${name.value.trim()}` : "Train and test";
  }

  function updateSource() {
    const createDirectorySource = DIRECTORY_SOURCES[kind];
    sourceType.hidden = !createDirectorySource;
    source =
      createDirectorySource && sourceType.value !== "table"
        ? createDirectorySource(kind, recordings)
        : createTableSource(kind);
    setChildren(
      sourceContainer,
      source.element,
      kind === "detector" && renderField("False alarms to allow", falseAlarms),
    );
  }

  function selectKind(newKind) {
    kind = newKind;
    setChildren(
      recipe,
      recipes[kind].map((value) => h("option", { value }, value)),
    );
    updateSource();
  }

  async function startTraining(event) {
    event.preventDefault();
    submitButton.disabled = true;
    jobPanel.showStarting();
    try {
      const request = {
        kind,
        name: name.value.trim(),
        recipe: recipe.value,
        max_hz: Number(maxHz.value) || null,
        channel: channel.getValue(),
        false_alarms: Number(falseAlarms.value),
        replace: isNameTaken(),
        ...(await source.getRequest()),
      };
      await followTraining((await sendJson("POST", buildUrl("jobs", "train"), request)).id);
      models.splice(0, Infinity, ...(await getJson("models")));
      updateSubmitButton();
    } catch (error) {
      jobPanel.showError(error);
    }
    submitButton.disabled = false;
  }

  const renderKindOption = ([value, { title, symbol, purpose, requirement }]) =>
    h(
      "label.option",
      h("input", { type: "radio", name: "kind", value, checked: value === kind, onchange: () => selectKind(value) }),
      h("span.symbol", createIcon(symbol)),
      h("b", title, h("small", value)),
      h("p", `${purpose} ${requirement}`),
    );
  selectKind("segmenter");
  const options = h(
    ".row.wide",
    renderField("Recipe", recipe),
    renderField("Listen no higher than (Hz)", maxHz),
    channel.element,
  );
  const form = h(
    "form",
    { onsubmit: startTraining },
    renderCard("What should it do?", h(".options", Object.entries(MODEL_KINDS).map(renderKindOption))),
    renderCard("What should it learn from?", sourceType, sourceContainer),
    renderCard(
      null,
      h(".row.wide", renderField("Name", name), submitButton),
      h("details", h("summary", "More options"), options),
      jobPanel.element,
    ),
  );
  return setChildren(page, heading, form);
}

const describeDirectory = ([value, text, recordingCount]) => ({
  value,
  text,
  detail: formatCount(recordingCount, "recording"),
});

/**
 * Shows the classes in the data that `getSelection` describes, and asks which are normal. `update` reloads them, and
 * `getNormal` resolves to the answer, or to undefined if there was no question.
 */
function createNormalQuestion(kind, getSelection) {
  const element = h(".notes");
  let latestRequest;
  let answer;

  function renderQuestion(allClasses, faulty = []) {
    const classes = allClasses.filter(({ name, normal }) => normal !== false || !faulty.includes(name));
    const isClassifier = kind === "classifier";
    if (!classes.length || (!isClassifier && classes.length === 1 && classes[0].normal)) return null;
    const items = classes.map(({ name, recordings, normal }) => ({
      ...describeDirectory([name, name, recordings]),
      checked: Boolean(normal),
    }));
    const isAmbiguous = classes.some(({ normal }) => normal === null);
    if (isClassifier && !classes.some(({ normal }) => normal))
      items.push({ value: NO_CLASS, text: "None of them", checked: !isAmbiguous });
    answer = createCheckboxList("Which of these are normal?", items);
    return [
      isClassifier
        ? renderCallout(`Classes: ${classes.map(({ name }) => name).join(", ")}`, "info")
        : h("p.muted", "It learns only what is normal. The rest is used to test it."),
      isAmbiguous && renderCallout("The names do not say which sound is healthy. Tick what is."),
      answer.element,
    ];
  }

  function update() {
    const selection = getSelection();
    answer = null;
    latestRequest = null;
    setChildren(element);
    if (!selection.table && !selection.data?.length) return;
    const request = sendJson("POST", buildUrl("jobs", "classes"), { kind, ...selection }).then(
      (classes) => request === latestRequest && setChildren(element, renderQuestion(classes, selection.faulty)),
      (error) => request === latestRequest && setChildren(element, renderCallout(error.message)),
    );
    latestRequest = request;
  }

  async function getNormal() {
    await latestRequest;
    if (answer && !answer.getValues().length) throw new Error("Tick which of these are normal.");
    return answer?.getValues().filter((name) => name !== NO_CLASS);
  }

  return { element, update, getNormal };
}

/** Returns a source of `controls` and the question on normal classes. `emptyMessage` is the error if nothing is selected. */
function createSourceWithQuestion(kind, controls, getSelection, emptyMessage) {
  const question = createNormalQuestion(kind, getSelection);
  controls.addEventListener("change", question.update);
  const getRequest = async () => {
    const selection = getSelection();
    if (!selection.table && !selection.data?.length) throw new Error(emptyMessage);
    return { ...selection, normal: await question.getNormal() };
  };
  return { element: [controls, question.element], getRequest };
}

function createEventSource(_, recordings) {
  const directory = renderSelect(listDirectoryChoices(recordings));
  const isFullyLabelled = h("input", { type: "checkbox" });
  const element = [
    renderField("The labelled recordings in", directory, "To label some, open a recording or start from Discover."),
    h("label.check", isFullyLabelled, "They are labelled from start to end, so all other sound is background"),
  ];
  return { element, getRequest: () => ({ data: [directory.value], fully_labelled: isFullyLabelled.checked }) };
}

function createClassSource(kind, recordings) {
  const title = "Tick one folder for each class. Or tick a single one, to learn its labels or its folders.";
  const directories = createCheckboxList(title, listDataDirectories(recordings).map(describeDirectory));
  const classSource = renderSelect([
    ["", "Folders, unless most recordings have labels"],
    ["directories", "Folders"],
    ["labels", "Labelled events"],
  ]);
  const controls = h(".menu", directories.element, renderField("Take the classes from", classSource));
  const getSelection = () => ({ data: directories.getValues(), classes_from: classSource.value || null });
  return createSourceWithQuestion(kind, controls, getSelection, "Tick a folder for each class.");
}

function createHealthSource(kind, recordings) {
  const items = listDataDirectories(recordings).map(describeDirectory);
  const normal = createCheckboxList("Normal sound", items);
  const faulty = createCheckboxList(
    "Faults, if you have any (only to test it)",
    items.filter(({ value }) => value),
  );
  const controls = h(".row.wide.top", normal.element, faulty.element);
  const getSelection = () => ({ data: normal.getValues(), faulty: faulty.getValues() });
  return createSourceWithQuestion(kind, controls, getSelection, "Tick the folders that hold normal sound.");
}

function createTableSource(kind) {
  const table = h("select", { onchange: updateColumns });
  const target = h("select");
  const errors = h(".notes");
  const hasTarget = KINDS_WITH_TARGET.includes(kind);
  let tables = [];

  function updateColumns() {
    const selected = tables.find(({ path }) => path === table.value);
    const columns = selected?.[kind === "regressor" ? "numeric_columns" : "columns"] ?? [];
    // A detector needs no labels, so by default it uses only a column that is named for them.
    const noColumn =
      kind === "detector" && !columns.includes("label") && h("option", { value: "" }, "None: all rows are normal");
    setChildren(
      target,
      noColumn,
      columns.map((value) => h("option", { value, selected: value === "label" }, value)),
    );
  }

  async function loadTables(selectedPath) {
    tables = await getJson("tables");
    setChildren(
      table,
      tables.map(({ path, rows }) =>
        h("option", { value: path, selected: path === selectedPath }, `${path} (${formatCount(rows, "row")})`),
      ),
    );
    table.dispatchEvent(new Event("change", { bubbles: true }));
  }

  async function uploadTable([file]) {
    setChildren(errors);
    await sendFile("POST", buildUrl("tables", file.name), file).then(
      ({ path }) => loadTables(path),
      (error) => setChildren(errors, renderCallout(error.message, "bad")),
    );
  }

  const chooser = createFileChooser("Upload a table", uploadTable, {
    multiple: false,
    selector: "button",
    accept: ".csv,.tsv,.jsonl",
  });
  const controls = h(
    ".menu",
    h(".row.wide", renderField("Table", table), hasTarget && renderField("Column to learn", target), chooser),
    h(
      "small",
      "A table has a path column, relative to its own folder, and may have start, end, label, group, rpm and others. An uploaded table goes into the top folder.",
    ),
    errors,
  );
  const getSelection = () => ({ table: table.value, target: (hasTarget && target.value) || null });
  const source = createSourceWithQuestion(kind, controls, getSelection, "Upload a table, or put one into the folder.");
  const loading = loadTables();
  return { ...source, getRequest: () => loading.then(source.getRequest) };
}
