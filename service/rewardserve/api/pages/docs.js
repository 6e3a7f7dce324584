// Shows this server's spec in Swagger UI.

const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
document.documentElement.classList.toggle("dark-mode", isDark);

const response = await fetch("openapi.json");
const spec = await response.json();

// Only the browser knows the path prefix that a proxy has put before the routes.
const root = new URL(".", location.href);
spec.servers = [{ url: root.origin + root.pathname.slice(0, -1) }];

SwaggerUIBundle({
  spec,
  dom_id: "#api",
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelExpandDepth: 2,  // Deep enough to show each field's description.
  defaultModelsExpandDepth: 0,  // The list of all schemas starts closed.
  validatorUrl: null,
});
