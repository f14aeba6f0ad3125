// The equations and the explanation of each step, for this model. Layer k is item k of its `layers`; layer 0 is the image.

import { formatCount, formatNumber } from "./dom.js";

/**
 * For each kind of layer k, whose input symbol is `input`: the formulas of z, of the backward pass and of the
 * gradients, the last two as [formula, name] and as text.
 */
const KINDS = {
  dense: (k, input, hasBias) => ({
    z: `W^{${k}}${input}${hasBias ? ` + b^{${k}}` : ""}`,
    backward: [`(W^{${k}})^{T}δ^{${k}}`, "BP2"],
    gradients: [
      hasBias && [`∂C/∂b^{${k}} = δ^{${k}}`, "BP3"],
      [`∂C/∂W^{${k}} = δ^{${k}}${/^[az]/.test(input) ? `(${input})` : input}^{T}`, "BP4"],
    ],
    backwardText: "returns along the weights that carried the activations forward",
    gradientText: "A weight’s gradient is the δ of the unit it feeds (row) times the value it carries (column).",
  }),
  conv: (k, input, hasBias) => ({
    z: `W^{${k}} patch(${input})${hasBias ? ` + b^{${k}}` : ""}`,
    backward: [`Σ (W^{${k}})^{T}δ^{${k}}`, "BP2"],
    gradients: [hasBias && [`∂C/∂b^{${k}} = Σ δ^{${k}}`, "BP3"], [`∂C/∂W^{${k}} = Σ δ^{${k}} patch^{T}`, "BP4"]],
    backwardText: "returns through the filters to each patch, and adds up where patches overlap",
    gradientText: "A filter’s is δ times its patch, summed over the positions.",
  }),
  pool: (k, input) => ({
    z: `window max(${input})`,
    backward: [`unpool(δ^{${k}})`],
    backwardText: "goes to the largest value of each window alone, since no other reached the cost",
  }),
  avgpool: (k, input) => ({
    z: `window mean(${input})`,
    backward: [`share(δ^{${k}})`],
    backwardText: "is shared equally among the values of each window",
  }),
  globalavgpool: (k, input) => ({
    z: `map mean(${input})`,
    backward: [`share(δ^{${k}})`],
    backwardText: "is shared equally among the positions of each map",
  }),
  res: (k, input, _, layer) => ({
    z: `${input} + the input of layer ${layer.block_start}`,
    backward: [`δ^{${k}}`],
    backwardText: "passes unchanged into the block, and also around it along the shortcut",
  }),
  norm: (k, input) => ({
    ...getNormalisationFormulas(k, input),
    backward: [`γδ^{${k}}/σ`],
    backwardText: "is scaled by γ/σ. Outside training, μ and σ are stored averages, so no error passes through them",
  }),
  layernorm: (k, input) => ({
    ...getNormalisationFormulas(k, input),
    backward: [`J^{T}δ^{${k}}`],
    backwardText:
      "returns through the normalisation’s Jacobian J: directly, through this image’s mean μ and through its spread σ",
  }),
  mean: (k, input) => ({
    z: `mean of the members’ ${input}`,
    backward: [`δ^{${k}}/N`],
    backwardText: "is divided equally among the ensemble’s N members, of which these layers are the first",
  }),
  // A module's input may come from any earlier layers, so no formula names it.
  module: (k, _input, _hasBias, { item, parameters }) => ({
    z: `${item}(…)`,
    backward: [k > 1 ? `∂C/∂z^{${k - 1}}` : ""],
    gradients: parameters.map((name) => [`∂C/∂${name}`]),
    gradientText: parameters.length > 0 && "Autograd computes a module’s gradients from its δ and its input.",
  }),
  custom: (k, input, _, { parameters }) => ({
    z: `forward(${input})`,
    backward: [`backward(δ^{${k}})`],
    gradients: parameters.map((name) => [`∂C/∂${name}`]),
    backwardText: "returns through the backward pass that was written for that layer",
    gradientText: parameters.length > 0 && "A layer of your own gives its gradients itself.",
  }),
};

const getNormalisationFormulas = (k, input) => ({
  z: `γ(${input} − μ)/σ + β`,
  gradients: [[`∂C/∂γ = Σ δ^{${k}}(${input} − μ)/σ`], [`∂C/∂β = Σ δ^{${k}}`]],
});

/** For each form of the output activation's derivative: BP1's formula from ∇ₐC and z, and its text. */
const BP1_FORMS = {
  cancelled: [
    (gradient) => gradient,
    (gradientText) => `This cost cancels the output’s slope, so δ is simply ${gradientText}.`,
  ],
  identity: [(gradient) => gradient, (gradientText) => `A linear output’s slope is 1, so δ is simply ${gradientText}.`],
  elementwise: [
    (gradient, z) => `${parenthesise(gradient)} ⊙ f′(${z})`,
    (gradientText) => `δ is ${gradientText}, times each output’s slope f′(z).`,
  ],
  softmax: [
    (gradient) => `J^{T}${parenthesise(gradient)}`,
    (gradientText) => `δ is ${gradientText}, passed through softmax’s Jacobian J = diag(a) − aaᵀ.`,
  ],
  jacobian: [
    (gradient) => `J^{T}${parenthesise(gradient)}`,
    (gradientText) => `δ is ${gradientText}, passed through the Jacobian J of the output’s activation.`,
  ],
};

const parenthesise = (term) => (term.includes(" ") ? `(${term})` : term);
export const hasTarget = (trace) => typeof trace?.cost === "number";
const hasExternal = (model) => model.layers.some(({ external }) => external);

/** Returns the index of the layer that adds layer k's output at the end of a residual block, or 0. */
function findShortcut({ layers }, k) {
  const index = layers.findIndex((layer) => layer.block_start === k + 1);
  return Math.max(index, 0);
}

function getFormulas(model, k) {
  const layer = model.layers[k];
  let input = `${model.layers[k - 1].activation ? "a" : "z"}^{${k - 1}}`;
  if (k === 1) input = hasExternal(model) ? "0" : "x";
  if (layer.external) input = `[x^{${k}}; ${input}]`;
  return KINDS[layer.kind](k, input, layer.parameters.includes("bias"), layer);
}

export function formatSummary({ name, layers, cost, member_count: memberCount }) {
  const hidden = layers.slice(0, -1).find(({ activation }) => activation)?.activation;
  const shape = [formatSize(layers[0]), ...layers.slice(1).map(({ item }) => item)].join(" → ");
  const parts = [
    name,
    memberCount > 1 && `the first of ${memberCount} members`,
    shape,
    hidden && `${hidden} hidden`,
    `${layers.at(-1).activation} output`,
    `${cost} cost`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function formatSize({ kind, height, width, channels }) {
  if (kind === "input") return `${height} × ${width} ${channels > 1 ? "colour " : ""}pixels`;
  return height * width > 1 ? `${formatCount(channels, "map")} of ${height} × ${width}` : formatCount(channels, "unit");
}

export function formatTitle({ layers }, k) {
  if (k === 0) return "Input";
  if (k === layers.length - 1) return `Layer ${k}, the output`;
  return layers[k].kind === "dense" ? `Layer ${k}` : `Layer ${k}, ${layers[k].item}`;
}

/** Returns the formulas above each of layer k's tiles, as [formula, name]. */
export function getEquations(model, k) {
  if (k === 0) {
    const error = hasExternal(model)
      ? "∂C/∂x^{k} from (W^{k})^{T}δ^{k}"
      : ["∂C/∂x", getFormulas(model, 1).backward[0]].filter(Boolean).join(" = ");
    const shortcut = findShortcut(model, 0);
    return { forward: [["x"]], backward: [[shortcut ? `${error} + δ^{${shortcut}}` : error]] };
  }
  const { activation } = model.layers[k];
  const [z, a, delta] = ["z", "a", "δ"].map((symbol) => `${symbol}^{${k}}`);
  const formulas = getFormulas(model, k);
  let error, name;
  if (k === model.layers.length - 1) {
    const { gradient, derivative } = model.bp1;
    [error, name] = [BP1_FORMS[derivative][0](gradient === "residual" ? `${a} − y` : "∇ₐC", z), "BP1"];
  } else {
    [error, name] = getFormulas(model, k + 1).backward;
    const shortcut = findShortcut(model, k);
    if (shortcut) error = `(${error} + δ^{${shortcut}})`;
    if (activation && model.layers[k + 1].kind !== "module") error += ` ⊙ f′(${z})`;
  }
  return {
    forward: [[`${z} = ${formulas.z}`], activation && [`${a} = ${activation}(${z})`]].filter(Boolean),
    backward: [[`${delta} = ${error}`, name]],
    gradient: formulas.gradients?.filter(Boolean) ?? [],
  };
}

function describeTarget({ task, classes, output_names: names }, { label }) {
  if (task !== "classification")
    return task === "autoencoder" ? "the input x" : "your value, standardised as in training";
  return names.length === classes.length
    ? `1 for “${classes[label]}” and 0 elsewhere`
    : `${label} for “${classes[label]}”`;
}

export function describeSaturation({ output_names: names }, { index, residual, factor }) {
  const output = names.length ? `“${names[index]}”` : index;
  const delta = factor ? `only ${formatNumber(factor)} of that` : "0 even in float64";
  return `Output ${output} is saturated: it misses by ${formatNumber(Math.abs(residual))}, yet its δ is ${delta}. With the cross-entropy cost, δ would be the whole miss.`;
}

/** Returns [heading, text] for δ at layer `k`, or for the gradients if `k` is −1. */
export function describeStep(model, trace, k) {
  const { layers, classes, task } = model;
  const label = task === "classification" ? `“${classes[trace.label]}”` : "the target";
  if (k < 0) {
    const gradientTexts = new Set(
      layers.map((_, index) => index > 0 && getFormulas(model, index).gradientText).reverse(),
    );
    const hasBias = layers.some(({ parameters }) => parameters?.includes("bias"));
    const text = [...gradientTexts, hasBias && "A bias needs only δ.", "Now take a step against them."];
    return [`${hasBias ? "BP3 and BP4" : "BP4"}: the gradients.`, text.filter(Boolean).join(" ")];
  }
  if (k === 0) {
    const subject = layers[0].channels > 1 ? "In the red, green and blue planes, brighter" : "Brighter";
    return [
      "Which pixels mattered.",
      `One more pass carries the error to the image. ${subject} where it is blue and darker where it is orange would ` +
        `bring the answer nearer to ${label}.`,
    ];
  }
  if (k === layers.length - 1) {
    const { gradient, derivative } = model.bp1;
    return [
      "BP1: the output’s error.",
      `The target y is ${describeTarget(model, trace)}, which makes the ${model.cost} cost C = ${formatNumber(trace.cost)}. ` +
        BP1_FORMS[derivative][1](gradient === "residual" ? "the miss, a − y" : "the cost’s own gradient, ∇ₐC") +
        (trace.saturation ? ` ${describeSaturation(model, trace.saturation)}` : ""),
    ];
  }
  const { backward, backwardText } = getFormulas(model, k + 1);
  const { delta } = trace.layers[k];
  const zeroCount = delta.reduce((count, value) => count + (value === 0), 0);
  const text = [
    backwardText
      ? `Layer ${k + 1}’s δ ${backwardText}.`
      : "Autograd sums δ over every path from this layer to the cost.",
    findShortcut(model, k) && `The shortcut adds layer ${findShortcut(model, k)}’s δ.`,
    layers[k].activation && "Each unit scales its share by its own slope f′(z).",
    zeroCount > 0 && `${zeroCount} of these ${delta.length} units get no δ.`,
    layers[k + 1].external && "The columns of W that belong to pixels take no part.",
  ];
  return [`${backward[1] ? "BP2: back" : "Back"} to layer ${k}.`, text.filter(Boolean).join(" ")];
}
