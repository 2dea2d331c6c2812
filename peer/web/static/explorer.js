import { call, token } from "/api.js";

const root = document.getElementById("explorer");
try {
  const spec = await call("/v1/openapi.json");
  const explorer = SwaggerUIBundle({
    spec,
    domNode: root,
    tagsSorter: (a, b) => (b === "jobs") - (a === "jobs"),
    validatorUrl: null, // which would be a request to the internet
    onComplete: () => explorer.preauthorizeApiKey("token", token()),
  });
} catch (error) {
  root.textContent = `${error.message} Open the dashboard first, and follow its API link.`;
}
