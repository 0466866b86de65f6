import type { FilePart } from "../../src/index.ts";
import { ExternalLink } from "../markdown/Markdown.tsx";
import { Icon } from "../widgets/Icon.tsx";

/** Only a file that is inside the message is shown. One that lives elsewhere is a link. */
export function Attachment({ file }: { file: FilePart }) {
  const name = file.filename ?? file.mediaType;
  if (file.url.startsWith("data:image/")) return <img class="picture" src={file.url} alt={name} />;
  return (
    <span class="file">
      <Icon name="file" />
      {file.url.startsWith("data:") ? (
        <a href={file.url} download={file.filename ?? ""} dir="auto">
          {name}
        </a>
      ) : (
        <ExternalLink href={file.url}>{name}</ExternalLink>
      )}
    </span>
  );
}
