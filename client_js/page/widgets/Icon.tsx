import {
  ArrowDown,
  ArrowUp,
  ArrowUpRight,
  Check,
  ChevronLeft,
  ChevronRight,
  CircleAlert,
  Copy,
  CornerDownRight,
  File,
  Image,
  ListTree,
  Menu,
  Paperclip,
  Pencil,
  Plus,
  RefreshCw,
  Square,
  X,
} from "lucide";
import { type ButtonHTMLAttributes, h } from "preact";

const SHAPES = {
  add: Plus,
  alert: CircleAlert,
  attach: Paperclip,
  check: Check,
  close: X,
  copy: Copy,
  down: ArrowDown,
  edit: Pencil,
  external: ArrowUpRight,
  file: File,
  image: Image,
  menu: Menu,
  next: ChevronRight,
  previous: ChevronLeft,
  retry: RefreshCw,
  send: ArrowUp,
  steer: CornerDownRight,
  stop: Square,
  timeline: ListTree,
};

type IconName = keyof typeof SHAPES;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class={`icon icon-${name}`} viewBox="0 0 24 24" aria-hidden="true">
      {SHAPES[name].map(([tag, attributes]) => h(tag, attributes))}
    </svg>
  );
}

interface IconButtonProps extends ButtonHTMLAttributes {
  icon: IconName;
  label: string;
}

export function IconButton({ icon, label, ...rest }: IconButtonProps) {
  return (
    <button type="button" class="icon-button" aria-label={label} title={label} {...rest}>
      <Icon name={icon} />
    </button>
  );
}
