// Pass or fail for a batch of units, each with its own recording.

import { openAdaptationDialog } from "../adapt.js";
import { buildUrl, followJob, getJson } from "../api.js";
import { buildLink, createIcon, h, setChildren } from "../dom.js";
import { formatCount, getBasename } from "../format.js";
import {
  createJobPanel,
  openJob,
  renderCard,
  renderCrumb,
  renderHeading,
  renderUnitTable,
  renderVerdict,
} from "../widgets.js";

const PAGE_SIZE = 200; // Rows that are shown before "Show more".

export default function showInspectionPage(page, { job: jobId }, { signal }) {
  const jobPanel = createJobPanel();
  const header = h("div");
  const body = h("div");
  setChildren(page, header, jobPanel.element, body);
  return followJob(jobId, signal, async (job) => {
    const { model } = job.request ?? {};
    const isDone = job.state === "done";
    const actions = [
      isDone &&
        h(
          "a.button",
          { href: buildUrl("jobs", jobId, "table"), download: "" },
          createIcon("download"),
          "Download the table",
        ),
      h("a.button", { href: buildLink("diagnose") }, "Inspect others"),
    ];
    const above = renderCrumb("Diagnose", buildLink("diagnose"));
    if (isDone || !header.firstChild)
      setChildren(header, renderHeading("Pass or fail", { above, below: model && `As heard by ${model}`, actions }));
    jobPanel.show(job);
    if (!isDone) return;
    // The model may have been renamed or deleted since the job ran.
    const canAdapt = await getJson("adaptation", model).then(
      (requirement) => requirement.can_adapt,
      () => false,
    );
    setChildren(body, renderUnits(job.result.units, job.request, canAdapt, signal));
  });
}

function renderUnits(units, request, canAdapt, signal) {
  const { model, channel, threshold } = request;
  const { fail = [], unknown = [], pass = [] } = Object.groupBy(units, (unit) => unit.verdict);
  const ordered = [...fail.toSorted((a, b) => b.score - a.score), ...unknown, ...pass];
  const total = formatCount(units.length, "unit");
  const getSummary = () => {
    if (fail.length) return ["bad", `${fail.length} of ${total} ${fail.length > 1 ? "fail" : "fails"}`];
    if (unknown.length) return ["warn", `${unknown.length} of ${total} cannot be judged`];
    return ["good", units.length > 1 ? `All ${total} pass` : "The unit passes"];
  };
  const renderUnitName = ({ path, id }) => {
    const openUnit = () => openJob("diagnose", { model, channel, threshold, path, id, as_unit: true });
    return h("button.text.wrapping", { onclick: openUnit }, path);
  };
  const selectNormalUnits = () => {
    const candidates = ordered.map(({ path, verdict }) => ({ value: path, text: getBasename(path), detail: verdict }));
    const inspectAgain = () => openJob("inspect", { ...request, data: units.map(({ path }) => path) });
    return openAdaptationDialog(request, candidates, inspectAgain, signal);
  };
  const list = h("div");
  const showRows = (rowCount) =>
    setChildren(
      list,
      renderCard(null, renderUnitTable(ordered.slice(0, rowCount), renderUnitName)),
      units.length > rowCount && h("button.more", { onclick: () => showRows(5 * rowCount) }, `Show more of ${total}`),
    );
  showRows(PAGE_SIZE);
  const adaptButton =
    canAdapt && pass.length < units.length && h("button", { onclick: selectNormalUnits }, "Some of these are normal");
  const detail = `Pass: ${pass.length}. Fail: ${fail.length}. Cannot tell: ${unknown.length}.`;
  return [renderVerdict(...getSummary(), detail, adaptButton), list];
}
